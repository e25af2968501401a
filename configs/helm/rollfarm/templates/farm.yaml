{{- /* A StatefulSet, since it starts no second farm on the records until the first has gone. */}}
{{- $probe := dict "path" "/healthz" "port" "http" "scheme" (upper (include "rollfarm.scheme" .)) | toJson }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "rollfarm.metadata" (list . "farm" "") | nindent 2 }}
spec:
  replicas: 1
  {{- /* In order, a pod that a bad setting keeps from starting would block the upgrade that mends it. */}}
  podManagementPolicy: Parallel
  serviceName: {{ include "rollfarm.name" . }}
  selector:
    matchLabels:
      {{- include "rollfarm.selector" (list . "farm") | nindent 6 }}
  template:
    metadata:
      {{- include "rollfarm.podMetadata" (list . "farm") | nindent 6 }}
        checksum/tls: {{ toJson .Values.tls | sha256sum | quote }}
    spec:
      {{- include "rollfarm.podSpec" (list . .Values.farm) | nindent 6 }}
      terminationGracePeriodSeconds: 120
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: farm
          {{- include "rollfarm.image" . | nindent 10 }}
          args: [serve, --no-worker]
          env:
            - {name: ROLLFARM_CONFIG, value: /etc/rollfarm/settings/farm.toml}
            {{- include "rollfarm.dial" (list . "token") | nindent 12 }}
            {{- with .Values.farm.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: grpc, containerPort: 7440}
            - {name: http, containerPort: 7441}
          {{- /* It answers only when it has read its journal, which may be long. */}}
          startupProbe:
            httpGet: {{ $probe }}
            periodSeconds: 1
            failureThreshold: 1800
          readinessProbe:
            httpGet: {{ $probe }}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 6
          livenessProbe:
            httpGet: {{ $probe }}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.farm.resources }}
          securityContext:
            {{- include "rollfarm.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: records, mountPath: /records}
            - {name: scratch, mountPath: /tmp}
            - {name: settings, mountPath: /etc/rollfarm/settings}
            - {name: tokens, mountPath: /etc/rollfarm/tokens}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/rollfarm/tls}
            {{- end }}
            {{- with .Values.farm.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: records
          persistentVolumeClaim:
            claimName: {{ .Values.records.existingClaim | default (print (include "rollfarm.name" .) "-records") | quote }}
        - {name: scratch, emptyDir: {}}
        - name: settings
          configMap: {name: {{ include "rollfarm.name" . }}-farm}
        - name: tokens
          secret:
            secretName: {{ include "rollfarm.tokenSecret" . | quote }}
            items:
              {{- range splitList " " (include "rollfarm.tokenFiles" .) }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
        {{- if .Values.tls.enabled }}
        {{- include "rollfarm.tlsVolume" (list . "ca.crt" "tls.crt" "tls.key") | nindent 8 }}
        {{- end }}
        {{- with .Values.farm.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
