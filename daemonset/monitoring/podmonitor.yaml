# For the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: belay
  namespace: belay-system
spec:
  namespaceSelector:
    matchNames: [belay-system, belay-power]
  selector:
    matchExpressions: [{key: app.kubernetes.io/name, operator: In, values: [belay, belay-power]}]
  podMetricsEndpoints:
    - port: http
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_name], targetLabel: job}
