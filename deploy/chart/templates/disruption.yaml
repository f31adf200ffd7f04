{{- $budgets := dict "server" .Values.server.maxDisrupted }}
{{- if .Values.gateway.enabled }}
{{- $_ := set $budgets "gateway" 1 }}
{{- end }}
{{- range $component, $pods := $budgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "triton-vllm.name" $ }}-{{ $component }}
  labels: {{- include "triton-vllm.labels" (list $ $component) | nindent 4 }}
spec:
  maxUnavailable: {{ $pods }}
  unhealthyPodEvictionPolicy: AlwaysAllow # a broken pod must not block a node's drain
  selector:
    matchLabels: {{- include "triton-vllm.selector" (list $ $component) | nindent 6 }}
{{- end }}
