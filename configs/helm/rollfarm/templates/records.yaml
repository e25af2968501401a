{{- if not .Values.records.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "rollfarm.metadata" (list . "farm" "-records") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.records.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.records.size }}}
{{- end }}
