# One durable Redis in the cluster. The Secret mcp-redis holds `redis-password`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - ../../../services
  - redis.yaml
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
                    value: redis://mcp-redis:6379?password_file=/secrets/redis/redis-password
