{{- $name := include "triton-vllm.name" . }}
{{- with .Values.server.hubToken }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-hub-token
  labels: {{- include "triton-vllm.labels" (list $ "server") | nindent 4 }}
data:
  token: {{ b64enc . | quote }}
{{- end }}
{{- if and .Values.gateway.enabled .Values.gateway.apiKeys }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-api-keys
  labels: {{- include "triton-vllm.labels" (list . "gateway") | nindent 4 }}
data:
  keys: {{ join "," .Values.gateway.apiKeys | b64enc | quote }}
{{- end }}
