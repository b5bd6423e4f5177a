{{- $name := include "muster.name" . }}
{{- /*
An Ingress cannot leave a path out, so this lists all but /metrics, which needs no token.
Some controllers refuse a dot in an Exact or a Prefix path.
*/}}
{{- $api := dict
  "/" "Exact" "/healthz" "Exact" "/readyz" "Exact" "/sign-in" "Exact" "/sign-out" "Exact"
  "/leaderboard" "Exact" "/compare" "Exact" "/usage" "Exact" "/watch" "Exact"
  "/v1" "Prefix" "/jobs" "Prefix" "/static" "Prefix" "/docs" "Prefix" "/openapi.json" "ImplementationSpecific"
}}
{{- $routes := list
  (dict "name" $name "values" .Values.ingress "service" $name "port" "http" "paths" $api)
  (dict "name" (printf "%s-dashboard" $name) "values" .Values.dashboard.ingress "service" (printf "%s-head-svc" $name) "port" "dashboard" "paths" (dict "/" "Prefix"))
}}
{{- range $route := $routes }}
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
          {{- range $path, $type := .paths }}
          - path: {{ $path }}
            pathType: {{ $type }}
            backend:
              service: {name: {{ $route.service }}, port: {name: {{ $route.port }}}}
          {{- end }}
{{- end }}
{{- end }}
