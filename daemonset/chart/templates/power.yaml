{{- if .Values.power.enabled }}
{{- $kustomization := .Files.Get "plain/power/kustomization.yaml" | fromYaml }}
{{- range $file := $kustomization.resources }}
{{- range $document := regexSplit "(?m)^---$" ($.Files.Get (print "plain/power/" $file)) -1 }}
{{- $object := fromYaml $document }}
{{- if eq $object.kind "Deployment" }}
  {{- include "belay.pod" (dict "pod" $object.spec.template.spec "values" $.Values "image" (first $kustomization.images)) }}
{{- else if eq $object.kind "ConfigMap" }}
  {{- if not (kindIs "invalid" $.Values.power.budget) }}
    {{- $_ := set $object.data "budget" (toString $.Values.power.budget) }}
  {{- end }}
{{- else if or (eq $object.kind "Namespace") (eq $file "kubelet-policy.yaml") }}
  {{- /* The templates, their Secrets and the Nodes' annotations are the user's, and outlast the controller. */}}
  {{- $_ := merge $object.metadata (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
{{- end }}
{{- if not (and (eq $object.kind "Namespace") (eq $object.metadata.name $.Release.Namespace)) }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
