{{- if .Values.monitoring.enabled }}
{{- $monitor := .Files.Get "plain/monitoring/podmonitor.yaml" | fromYaml }}
{{- with .Values.monitoring.labels }}
  {{- $_ := set $monitor.metadata "labels" . }}
{{- end }}
{{ toYaml $monitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $monitor.metadata | nindent 2 }}
spec: {{- .Files.Get "plain/monitoring/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: belay-dashboard
  namespace: belay-system
  labels: {grafana_dashboard: "1"}
data:
  belay.json: {{ .Files.Get "plain/monitoring/dashboard.json" | quote }}
{{- end }}
