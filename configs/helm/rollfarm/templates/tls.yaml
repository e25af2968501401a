{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $name := include "rollfarm.name" . }}
{{- $host := include "rollfarm.host" . }}
{{- $names := concat (list $name (trimSuffix ".svc" $host) $host (print $host ".cluster.local") "localhost") .Values.tls.extraNames }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "rollfarm.tlsSecret" .) }}
{{- $data := $kept.data | default dict }}
{{- if not (hasKey $data "ca.key") }}
{{- $authority := genCA (print $name " authority") 3650 }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "ca.key" (b64enc $authority.Key) }}
{{- end }}
{{- /* New names are signed by the old authority, which workers and clients already trust. */}}
{{- if or (not (hasKey $data "tls.crt")) (ne (dig "metadata" "annotations" "rollfarm/names" "" $kept) (join "," $names)) }}
{{- $signed := genSignedCert $name nil $names 3650 (buildCustomCert (get $data "ca.crt") (get $data "ca.key")) }}
{{- $data = merge (dict "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key)) $data }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "rollfarm.metadata" (list . "farm" "-tls") | nindent 2 }}
  annotations:
    rollfarm/names: {{ join "," $names | quote }}
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
