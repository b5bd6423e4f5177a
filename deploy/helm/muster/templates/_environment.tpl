{{/* Takes a variable's name, a Secret's and a key. */}}
{{- define "muster.fromSecret" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }}}
{{- end }}

{{/* Takes a dict, and leaves out what is empty. */}}
{{- define "muster.variables" -}}
{{- range $name, $value := . }}
{{- if ne (toString $value) "" }}
- {name: {{ $name }}, value: {{ toString $value | quote }}}
{{- end }}
{{- end }}
{{- end }}

{{/* KubeRay would set the wait for a death's cause to 0, and a rank killed for memory would then pass for a lost one. */}}
{{- define "muster.everyPodsEnvironment" -}}
{{- $store := .Values.store -}}
{{ include "muster.variables" (dict
  "AWS_ENDPOINT_URL" $store.endpoint
  "AWS_DEFAULT_REGION" $store.region
  "RAY_ENABLE_RECORD_ACTOR_TASK_LOGGING" 1
  "RAY_USAGE_STATS_ENABLED" 0
  "RAY_free_objects_batch_size" 1
  "RAY_preload_python_modules" "muster_workers.agent.rank_actor"
  "RAY_timeout_ms_task_wait_for_death_info" 1000
) }}
{{- if $store.secret }}
{{ include "muster.fromSecret" (list "AWS_ACCESS_KEY_ID" $store.secret "AWS_ACCESS_KEY_ID") }}
{{ include "muster.fromSecret" (list "AWS_SECRET_ACCESS_KEY" $store.secret "AWS_SECRET_ACCESS_KEY") }}
{{- end }}
{{- end }}

{{/* The variables from the values: the chart's `env`, and then the group's. Takes the chart's `root` and a `group`. */}}
{{- define "muster.givenEnvironment" -}}
{{- $own := .group.env | default list -}}
{{- $names := list -}}
{{- range $own }}{{ $names = append $names .name }}{{ end -}}
{{- $variables := list -}}
{{- range .root.Values.env -}}
  {{- if not (has .name $names) }}{{ $variables = append $variables . }}{{ end -}}
{{- end -}}
{{- range $variables }}{{ $names = append $names .name }}{{ end -}}
{{- /* libfabric takes huge pages by default, and a pod that has asked for none may use none. */ -}}
{{- if and (include "muster.hasEfa" .group) (not .group.hugePagesMi) (not (has "FI_EFA_USE_HUGE_PAGE" $names)) -}}
  {{- $variables = append $variables (dict "name" "FI_EFA_USE_HUGE_PAGE" "value" "0") -}}
{{- end -}}
{{- range concat $variables $own }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* The variables of the API and the scheduler. The pods that run jobs get neither the database nor the admin's token. */}}
{{- define "muster.serviceEnvironment" -}}
{{- $nodeGroups := list -}}
{{- range include "muster.workerGroups" . | fromYaml -}}
  {{- $nodeGroups = append $nodeGroups (dict
    "max_nodes" .maxReplicas "cpus" .cpus "gpus" .gpus "memory_gb" (mulf .memoryGi 1.073741824)
    "accelerator_type" (.acceleratorType | default nil)
  ) -}}
{{- end -}}
{{- $variables := dict
  "MUSTER_STORE" .Values.store.uri
  "MUSTER_PUBLIC_STORE_URL" .Values.store.publicUrl
  "MUSTER_INSTALLATION" (printf "%s/%s" .Release.Namespace .Release.Name)
  "MUSTER_DRAIN_S" .Values.upgrade.drainSeconds
  "MUSTER_NODE_GROUPS" (toJson $nodeGroups)
  "MUSTER_DASHBOARD_URL" (include "muster.dashboardUrl" .)
  "MUSTER_PUBLIC_URL" (ternary (include "muster.ingressUrl" .Values.ingress) "http://127.0.0.1:8000" .Values.ingress.enabled)
  "MUSTER_MLFLOW_URI" .Values.mlflow.uri
  "MUSTER_LOG_FORMAT" "json"
  "MUSTER_LOG_FILE" "/proc/1/fd/1"
  "RAY_SERVE_CONTROL_LOOP_INTERVAL_S" 0.3
  "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS" 5000
  "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S" 60
  "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP" 0
  "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD" 0
  "RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT" "1000000"
-}}
{{- range $name, $value := .Values.settings -}}
  {{- $_ := set $variables (printf "MUSTER_%s" (upper $name)) (ternary (join "," $value) $value (kindIs "slice" $value)) -}}
{{- end -}}
{{ include "muster.variables" $variables }}
{{ include "muster.fromSecret" (list "MUSTER_DATABASE" .Values.database.secret .Values.database.key) }}
{{ include "muster.fromSecret" (list "MUSTER_TOKEN" (include "muster.tokens" .) "admin_token") }}
{{- with .Values.mlflow.secret }}
{{ include "muster.fromSecret" (list "MUSTER_MLFLOW_TOKEN" . "token") }}
{{- end }}
{{- end }}
