{{- if not .Values.tokens.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "rollfarm.tokenSecret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "rollfarm.metadata" (list . "farm" "-tokens") | nindent 2 }}
data:
  {{- range prepend (splitList " " (include "rollfarm.tokenFiles" .)) "token" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
