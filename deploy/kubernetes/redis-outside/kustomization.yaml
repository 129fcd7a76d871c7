# A Redis or Valkey that is run elsewhere. The Secret mcp-redis holds `url`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: mcp-replica
      spec:
        template:
          spec:
            containers:
              - name: replica
                env:
                  - name: MCP_REPLICAS_REDIS_URL
                    valueFrom: {secretKeyRef: {name: mcp-redis, key: url}}
