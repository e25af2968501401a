{{- /* For `helm test`: runs one command in a sandbox, as a client would. */}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "rollfarm.metadata" (list . "test" "-test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "rollfarm.podSpec" (list . (pick .Values.farm "nodeSelector" "tolerations")) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "rollfarm.image" . | nindent 6 }}
      args: [exec, --image, host, --, "true"]
      env:
        {{- include "rollfarm.dial" (list . "token") | nindent 8 }}
        {{- if .Values.tls.enabled }}
        - {name: ROLLFARM_TLS_CA_FILE, value: /etc/rollfarm/tls/ca.crt}
        {{- end }}
      securityContext:
        {{- include "rollfarm.unprivileged" . | nindent 8 }}
  {{- if .Values.tls.enabled }}
      volumeMounts:
        - {name: tls, mountPath: /etc/rollfarm/tls}
  volumes:
    {{- include "rollfarm.tlsVolume" (list . "ca.crt") | nindent 4 }}
  {{- end }}
