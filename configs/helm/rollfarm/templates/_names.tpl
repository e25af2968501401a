{{/* Names and labels. A StatefulSet's name must leave room for a hash in a label of 63 letters. */}}

{{- define "rollfarm.name" -}}
{{- $name := ternary .Release.Name (printf "%s-rollfarm" .Release.Name) (contains "rollfarm" .Release.Name) -}}
{{- if gt (len $name) 52 -}}
{{- fail (printf "the name %s has over 52 characters; shorten the release's name" $name) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{- define "rollfarm.host" -}}
{{ include "rollfarm.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "rollfarm.scheme" -}}
{{ ternary "https" "http" .Values.tls.enabled }}
{{- end }}

{{- define "rollfarm.url" -}}
{{ include "rollfarm.scheme" . }}://{{ include "rollfarm.host" . }}:7440
{{- end }}

{{- define "rollfarm.tokenSecret" -}}
{{ .Values.tokens.existingSecret | default (printf "%s-tokens" (include "rollfarm.name" .)) }}
{{- end }}

{{- define "rollfarm.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "rollfarm.name" .)) }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "rollfarm.selector" -}}
app.kubernetes.io/name: rollfarm
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root, a component, and what follows the release's name in the object's. */}}
{{- define "rollfarm.metadata" -}}
{{- $root := first . -}}
name: {{ include "rollfarm.name" $root }}{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "rollfarm.selector" (initial .) | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
{{- end }}
