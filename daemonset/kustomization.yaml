apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - crds.yaml
  - rbac.yaml
  - config.yaml
  - csidriver.yaml
  - daemonset.yaml
  - agent-policy.yaml
  - claim-policy.yaml
  - uninstall-guard.yaml
# `make push IMAGE=…` rewrites this entry.
images:
  - name: belay.invalid/belay
    newName: belay.invalid/belay
    newTag: 0.1.0
