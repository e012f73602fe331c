# For the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: belay
  namespace: belay-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: belay}
  podMetricsEndpoints:
    - port: http
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: replace, replacement: belay, targetLabel: job}
