{{- if .Values.modelCache.persistent }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "triton-vllm.name" . }}-cache
  labels: {{- include "triton-vllm.labels" (list . "server") | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.modelCache.accessMode }}]
  {{- with .Values.modelCache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ .Values.modelCache.size }} }
{{- end }}
