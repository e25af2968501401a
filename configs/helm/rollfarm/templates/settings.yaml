{{- /* One each, so that a change to the farm's settings restarts no worker. */}}
{{- range list "farm" "worker" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rollfarm.metadata" (list $ . (print "-" .)) | nindent 2 }}
data:
  farm.toml: |
    {{- include (printf "rollfarm.%sToml" .) $ | trim | nindent 4 }}
{{- end }}
