apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - podmonitor.yaml
# Grafana's sidecar loads the ConfigMaps that have this label.
configMapGenerator:
  - name: belay-dashboard
    namespace: belay-system
    files: [belay.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
