{{- /* Lays the values for the image and the logs over a pod's spec in place, and prints nothing. */}}
{{- define "belay.pod" }}
  {{- $values := .values }}
  {{- $image := printf "%s:%v" (default .image.newName $values.image.repository) (default .image.newTag $values.image.tag) }}
  {{- if $values.imagePullSecrets }}
    {{- $_ := set .pod "imagePullSecrets" $values.imagePullSecrets }}
  {{- end }}
  {{- range $container := .pod.containers }}
    {{- $_ := set . "image" $image }}
    {{- with $values.image.pullPolicy }}
      {{- $_ = set $container "imagePullPolicy" . }}
    {{- end }}
    {{- if ne $values.log.format "text" }}
      {{- $_ = set . "env" (append .env (dict "name" "BELAY_LOG_FORMAT" "value" $values.log.format)) }}
    {{- end }}
    {{- if ne $values.log.level "info" }}
      {{- $_ = set . "env" (append .env (dict "name" "BELAY_LOG_LEVEL" "value" $values.log.level)) }}
    {{- end }}
  {{- end }}
{{- end }}
