{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "muster.name" $ }}
  labels: {{- include "muster.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "muster.podLabels" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Ray and the process groups take any port. */}}
    - from:
        - podSelector:
            matchLabels: {{- include "muster.podLabels" $ | nindent 14 }}
    - from: {{ toJson .operatorFrom }}
      ports: [{port: serve}, {port: dashboard}]
    - ports: [{port: serve}]
      {{- with .apiFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- with .dashboardFrom }}
    - from: {{ toJson . }}
      ports: [{port: dashboard}]
    {{- end }}
{{- end }}
{{- end }}
