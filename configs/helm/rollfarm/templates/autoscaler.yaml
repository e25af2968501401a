{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- $name := include "rollfarm.name" $ }}
{{- $targets := dict "rollfarm_queued_episodes" .queuedPerWorker "rollfarm_running_episodes" .runningPerWorker }}
{{- if eq .kind "hpa" }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "rollfarm.metadata" (list $ "worker" "-worker") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-worker}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  behavior: {{ toJson .behavior }}
  metrics:
    {{- range $metric, $target := $targets }}
    - type: External
      external:
        metric:
          name: {{ $metric }}
          selector:
            matchLabels: {service: {{ $name }}}
        target: {type: AverageValue, averageValue: {{ int $target | quote }}}
    {{- end }}
{{- else }}
{{- $prometheus := required "autoscaling.prometheusUrl is required with KEDA" .prometheusUrl }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "rollfarm.metadata" (list $ "worker" "-worker") | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $name }}-worker}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{ toJson .behavior }}
  triggers:
    {{- range $metric, $target := $targets }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $prometheus }}
        query: max({{ $metric }}{namespace="{{ $.Release.Namespace }}",service="{{ $name }}"})
        threshold: {{ int $target | quote }}
        {{- /* A farm that is restarting has no metrics, and its workers must stay. */}}
        ignoreNullValues: "false"
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
