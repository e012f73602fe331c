# Keep this equal to the ConfigMap belay-config, if the cluster has DaemonSet nodes too.
# As shipped, the node does not arm and no pod gets a NIC. docs/config.md lists every key.
fencing:
  mode: observe
