{{- if .Values.modelCache.size }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "muster.name" . }}-models
  labels: {{- include "muster.labels" . | nindent 4 }}
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.modelCache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.modelCache.size | quote }}}
{{- end }}
