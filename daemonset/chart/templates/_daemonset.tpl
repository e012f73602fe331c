{{- /* Changes the DaemonSet's .spec in place, and prints nothing. */}}
{{- define "belay.daemonset" }}
  {{- $values := .values }}
  {{- $pod := .spec.template.spec }}
  {{- $image := printf "%s:%v" (default .image.newName $values.image.repository) (default .image.newTag $values.image.tag) }}
  {{- $_ := mergeOverwrite $pod.nodeSelector $values.nodeSelector }}
  {{- $_ = merge .spec.template.metadata.labels $values.podLabels }}
  {{- $_ = merge .spec.template.metadata.annotations $values.podAnnotations }}
  {{- with $values.imagePullSecrets }}
    {{- $_ = set $pod "imagePullSecrets" . }}
  {{- end }}
  {{- if $values.maxUnavailable }}
    {{- $_ = set .spec "updateStrategy" (dict "rollingUpdate" (dict "maxUnavailable" $values.maxUnavailable)) }}
  {{- end }}
  {{- range $pod.volumes }}
    {{- if eq .name "kubelet" }}
      {{- $_ = set .hostPath "path" $values.kubeletDir }}
    {{- end }}
  {{- end }}
  {{- range $container := $pod.containers }}
    {{- $_ = set . "image" $image }}
    {{- with $values.image.pullPolicy }}
      {{- $_ = set $container "imagePullPolicy" . }}
    {{- end }}
    {{- if ne $values.log.format "text" }}
      {{- $_ = set . "env" (append .env (dict "name" "BELAY_LOG_FORMAT" "value" $values.log.format)) }}
    {{- end }}
    {{- if ne $values.log.level "info" }}
      {{- $_ = set . "env" (append .env (dict "name" "BELAY_LOG_LEVEL" "value" $values.log.level)) }}
    {{- end }}
    {{- if eq .name "agent" }}
      {{- $_ = mergeOverwrite .resources $values.agentResources }}
    {{- end }}
  {{- end }}
{{- end }}
