apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mcp-redis
spec:
  replicas: 1 # a second would have data of its own; no disruption budget, which would block every drain
  serviceName: mcp-redis
  selector:
    matchLabels: {app: mcp-redis}
  template:
    metadata:
      labels: {app: mcp-redis}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999 # the image's redis user
        runAsGroup: 999
        fsGroup: 999 # a new volume belongs to root
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8.8
          command: [sh, /etc/mcp-replicas/redis.sh, server] # noeviction and appendfsync always
          workingDir: /data
          ports:
            - {name: redis, containerPort: 6379}
          env:
            - {name: SECRETS, value: /secrets/redis}
          # No liveness probe: it would kill a Redis that is slow to load its data, again and again.
          readinessProbe:
            exec:
              command: [sh, -c, "sh /etc/mcp-replicas/redis.sh cli ping | grep -q PONG"]
            periodSeconds: 2 # after a restart, calls are waiting for this
            timeoutSeconds: 3
          resources:
            requests: {cpu: 500m, memory: 512Mi} # no limit: it evicts nothing, so it would be killed at each load
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: script, mountPath: /etc/mcp-replicas, readOnly: true}
            - {name: redis, mountPath: /secrets/redis, readOnly: true}
      volumes:
        - {name: script, configMap: {name: mcp-redis}}
        - {name: redis, secret: {secretName: mcp-redis}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi} # every write waits for this disk: choose a fast storage class
---
apiVersion: v1
kind: Service
metadata:
  name: mcp-redis
spec:
  # Not headless: the address outlasts the pod, so replicas need not wait for DNS after a restart.
  selector: {app: mcp-redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mcp-redis
spec:
  podSelector:
    matchLabels: {app: mcp-redis}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
      from:
        - podSelector:
            matchLabels: {app: mcp-replica}
