apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rollfarm.metadata" (list . "worker" "-worker") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.worker.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "rollfarm.selector" (list . "worker") | nindent 6 }}
  template:
    metadata:
      {{- include "rollfarm.podMetadata" (list . "worker") | nindent 6 }}
    spec:
      {{- include "rollfarm.podSpec" (list . .Values.worker) | nindent 6 }}
      {{- /* The worker ends what is left by itself, and so can tell the farm. */}}
      terminationGracePeriodSeconds: {{ add .Values.worker.drainSeconds 60 }}
      {{- /* The pod's pause process then reaps the orphans of a slot that has died. */}}
      shareProcessNamespace: true
      containers:
        - name: worker
          {{- include "rollfarm.image" . | nindent 10 }}
          args: [worker]
          env:
            - {name: ROLLFARM_CONFIG, value: /etc/rollfarm/settings/farm.toml}
            {{- /* The host's name would be cut to 63 characters. */}}
            - name: ROLLFARM_WORKER_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- include "rollfarm.dial" (list . "worker-token") | nindent 12 }}
            {{- with .Values.worker.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- /* No liveness probe: a worker that has lost its farm must live, to keep its episodes. */}}
          readinessProbe:
            exec:
              command: [test, -e, /var/lib/rollfarm/ready]
            periodSeconds: 5
            timeoutSeconds: 10
          resources: {{ toJson .Values.worker.resources }}
          securityContext:
            privileged: true
            runAsUser: 0
          volumeMounts:
            {{- /* A sandbox's overlay cannot be written on the container's own. */}}
            - {name: state, mountPath: /var/lib/rollfarm}
            - {name: settings, mountPath: /etc/rollfarm/settings}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/rollfarm/tls}
            {{- end }}
            {{- with .Values.worker.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: state, emptyDir: {}}
        - name: settings
          configMap: {name: {{ include "rollfarm.name" . }}-worker}
        {{- if .Values.tls.enabled }}
        {{- include "rollfarm.tlsVolume" (list . "ca.crt") | nindent 8 }}
        {{- end }}
        {{- with .Values.worker.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
