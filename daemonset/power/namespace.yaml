# It also holds your PodTemplates, their Secrets, and the Jobs that are made from them.
apiVersion: v1
kind: Namespace
metadata:
  name: belay-power
  labels:
    # No other level admits a pod on the host's network.
    pod-security.kubernetes.io/enforce: privileged
