{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "rollfarm.metadata" (list . "farm" "") | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "rollfarm.selector" (list . "farm") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      scheme: {{ include "rollfarm.scheme" . }}
      interval: {{ quote .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ include "rollfarm.tokenSecret" . | quote }}, key: metrics-token}
      {{- if .Values.tls.enabled }}
      tlsConfig:
        serverName: {{ include "rollfarm.host" . }}
        ca:
          secret: {name: {{ include "rollfarm.tlsSecret" . | quote }}, key: ca.crt}
      {{- end }}
{{- end }}
