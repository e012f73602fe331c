apiVersion: v1
kind: ConfigMap
metadata:
  name: belay-config
  namespace: belay-system
data:
  # As shipped, no node arms and no pod gets a NIC. docs/config.md lists every key.
  config.yaml: |
    fencing:
      mode: observe
