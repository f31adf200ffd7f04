{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "triton-vllm.name" . }}-server
  labels: {{- include "triton-vllm.labels" (list . "server") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "triton-vllm.selector" (list . "server") | nindent 6 }}
  policyTypes: [Ingress]
  # A rule with no peers would admit everyone, so each is left out unless it has some.
  ingress:
    {{- if .Values.gateway.enabled }}
    - ports: [{ port: grpc }]
      from:
        - podSelector:
            matchLabels: {{- include "triton-vllm.selector" (list . "gateway") | nindent 14 }}
    {{- end }}
    {{- with .Values.networkPolicy.clients }}
    - ports: [{ port: grpc }{{ if not $.Values.tls.serverSecret }}, { port: http }{{ end }}]
      from: {{ toJson . }}
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - ports: [{ port: metrics }]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
