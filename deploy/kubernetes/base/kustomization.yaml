# nginx and the replicas. Apply ../redis-inside or ../redis-outside, which add Redis: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../nginx
  - nginx.yaml
  - replica.yaml
images:
  - name: mcp-server # yours: services/Dockerfile, target replica
    newName: registry.example/mcp-server
    newTag: "1"
