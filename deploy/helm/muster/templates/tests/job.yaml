apiVersion: v1
kind: Pod
metadata:
  name: {{ include "muster.name" . }}-test
  labels: {{- include "muster.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext: {{ toJson .Values.podSecurityContext }}
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  nodeSelector: {{ toJson .Values.head.nodeSelector }}
  tolerations: {{ toJson .Values.head.tolerations }}
  containers:
    - name: test
      image: {{ include "muster.cpuImage" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      securityContext: {{ toJson .Values.securityContext }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 256Mi}
      {{- /* A real job, so it tries the API, the database, the autoscaler, a process group and the store. */}}
      command: [muster, netcheck, --workers, "2", --gpus-per-worker, "0", --size, "1024", --name, helm test]
      env:
        - {name: MUSTER_URL, value: "http://{{ include "muster.name" . }}:{{ .Values.service.port }}"}
        {{- include "muster.fromSecret" (list "MUSTER_TOKEN" (include "muster.tokens" .) "admin_token") | nindent 8 }}
