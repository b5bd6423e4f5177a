{{- if not .Values.tokens.secret }}
{{- $name := include "muster.tokens" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "muster.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  {{- range $key := list "admin_token" "auth_token" }}
  {{ $key }}: {{ get $kept $key | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
