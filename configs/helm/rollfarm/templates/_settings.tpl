{{/* Each component's farm.toml. Helm's own `toToml` would write 512 as 512.0, which is refused. */}}

{{- define "rollfarm.tomlValue" -}}
{{- if kindIs "map" . -}}
{{- $pairs := list -}}
{{- range $key, $value := . -}}
{{- $pairs = append $pairs (printf "%s = %s" (toJson $key) (include "rollfarm.tomlValue" $value)) -}}
{{- end -}}
{ {{ join ", " $pairs }} }
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end }}

{{/* Takes a component, the user's settings for it, and those that the chart depends on. */}}
{{- define "rollfarm.toml" -}}
{{- $component := index . 0 -}}
{{- $theirs := index . 1 -}}
{{- range $section, $keys := index . 2 -}}
{{- range $key, $_ := $keys -}}
{{- if hasKey (get $theirs $section | default dict) $key -}}
{{- fail (printf "%s.settings.%s.%s is set by the chart; see values.yaml for what to set instead" $component $section $key) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- range $section, $keys := mergeOverwrite (deepCopy $theirs) (index . 2) }}
[{{ $section }}]
{{- range $key, $value := $keys }}
{{- if not (kindIs "invalid" $value) }}
{{ toJson $key }} = {{ include "rollfarm.tomlValue" $value }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "rollfarm.farmToml" -}}
{{- $tokens := "/etc/rollfarm/tokens" -}}
{{- /* Only a client may read the metrics, so this one has the smallest quotas that there are. */ -}}
{{- $clients := dict "metrics" (dict "token_file" (print $tokens "/metrics-token") "max_episodes" 1 "max_grades" 1 "max_queued" 1) -}}
{{- range $name, $terms := .Values.clients -}}
{{- if or (eq $name "metrics") (not (regexMatch "^[a-zA-Z0-9][a-zA-Z0-9_.-]*$" $name)) -}}
{{- fail (printf "clients: %q cannot be a name; use letters, digits, `_`, `.` and `-`, and not `metrics`" $name) -}}
{{- end -}}
{{- $own := ternary dict (dict "token_file" (printf "%s/client-%s" $tokens $name)) (eq $name "default") -}}
{{- $_ := set $clients $name (merge $own $terms) -}}
{{- end -}}
{{- $ours := dict "clients" $clients "farm" (dict
  "listen" (print .Values.farm.address ":7440")
  "http" (print .Values.farm.address ":7441")
  "out" "/records/rollouts"
  "worker_token_file" (print $tokens "/worker-token")
  "runtime" (first .Values.worker.runtimes)
  "keep_episodes" true) -}}
{{- if .Values.tls.enabled -}}
{{- $_ := set $ours "tls" (dict
  "cert_file" "/etc/rollfarm/tls/tls.crt"
  "key_file" "/etc/rollfarm/tls/tls.key"
  "ca_file" "/etc/rollfarm/tls/ca.crt") -}}
{{- end -}}
{{- include "rollfarm.toml" (list "farm" .Values.farm.settings $ours) -}}
{{- end }}

{{- define "rollfarm.workerToml" -}}
{{- $ours := dict "worker" (dict
  "state_dir" "/var/lib/rollfarm"
  "ready_file" "/var/lib/rollfarm/ready"
  "drain_timeout" (printf "%ds" (int .Values.worker.drainSeconds))
  "runtimes" .Values.worker.runtimes) -}}
{{- if .Values.tls.enabled -}}
{{- $_ := set $ours "tls" (dict "ca_file" "/etc/rollfarm/tls/ca.crt") -}}
{{- end -}}
{{- include "rollfarm.toml" (list "worker" .Values.worker.settings $ours) -}}
{{- end }}
