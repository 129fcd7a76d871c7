# For deploy/kubernetes. Kustomize reads files only from the folder of the kustomization that names them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: mcp-redis
    files: [redis.sh]
