{{- /* Changes the DaemonSet's .spec in place, and prints nothing. */}}
{{- define "belay.daemonset" }}
  {{- $values := .values }}
  {{- $pod := .spec.template.spec }}
  {{- include "belay.pod" (dict "pod" $pod "values" $values "image" .image) }}
  {{- $_ := mergeOverwrite $pod.nodeSelector $values.nodeSelector }}
  {{- $_ = merge .spec.template.metadata.labels $values.podLabels }}
  {{- $_ = merge .spec.template.metadata.annotations $values.podAnnotations }}
  {{- if $values.maxUnavailable }}
    {{- $_ = set .spec "updateStrategy" (dict "rollingUpdate" (dict "maxUnavailable" $values.maxUnavailable)) }}
  {{- end }}
  {{- range $pod.volumes }}
    {{- if eq .name "kubelet" }}
      {{- $_ = set .hostPath "path" $values.kubeletDir }}
    {{- end }}
  {{- end }}
  {{- range $pod.containers }}
    {{- if eq .name "agent" }}
      {{- $_ = mergeOverwrite .resources $values.agentResources }}
    {{- end }}
  {{- end }}
{{- end }}
