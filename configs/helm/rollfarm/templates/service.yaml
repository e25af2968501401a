apiVersion: v1
kind: Service
metadata:
  {{- include "rollfarm.metadata" (list . "farm" "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "rollfarm.selector" (list . "farm") | nindent 4 }}
  ports:
    - {name: grpc, port: 7440, targetPort: grpc}
    - {name: http, port: 7441, targetPort: http}
