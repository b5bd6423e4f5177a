{{- $name := include "muster.name" . }}
{{- $routes := list
  (dict "name" $name "values" .Values.ingress "service" $name "port" "http")
  (dict "name" (printf "%s-dashboard" $name) "values" .Values.dashboard.ingress "service" (printf "%s-head-svc" $name) "port" "dashboard")
}}
{{- range $routes }}
{{- if .values.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ .name }}
  labels: {{- include "muster.labels" $ | nindent 4 }}
  annotations: {{ toJson .values.annotations }}
spec:
  {{- with .values.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .values.tlsSecret }}
  tls:
    - {hosts: [{{ .values.host | quote }}], secretName: {{ .values.tlsSecret | quote }}}
  {{- end }}
  rules:
    - host: {{ .values.host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ .service }}, port: {name: {{ .port }}}}
{{- end }}
{{- end }}
