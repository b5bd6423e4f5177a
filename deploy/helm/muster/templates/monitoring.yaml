{{- $name := include "muster.name" . }}
{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (deepCopy $monitoring.labels) (include "muster.labels" . | fromYaml) }}
{{- $job := printf "%s/%s" .Release.Namespace $name }}
{{- if and $monitoring.podMonitor (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "muster.apiPodLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ $job }}}
{{- if and $monitoring.alerts (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job="muster"` (printf "job=%q" $job) | nindent 2 }}
{{- end }}
{{- end }}
{{- if $monitoring.grafanaDashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-grafana
  labels:
    {{- include "muster.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  muster.json: {{ .Files.Get "files/grafana.json" | quote }}
{{- end }}
