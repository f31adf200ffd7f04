{{- $name := include "triton-vllm.name" . }}
# One DNS name with every ready replica's address: the gateway and the SDK choose among them.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replicas
  labels: {{- include "triton-vllm.labels" (list . "server") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "triton-vllm.selector" (list . "server") | nindent 4 }}
  ports:
    - { name: grpc, port: 8001, targetPort: grpc }
---
# One address, for clients such as tritonclient. Each connection stays with one replica.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-server
  labels: {{- include "triton-vllm.labels" (list . "server") | nindent 4 }}
spec:
  selector: {{- include "triton-vllm.selector" (list . "server") | nindent 4 }}
  ports:
    - { name: grpc, port: 8001, targetPort: grpc }
    {{- if not .Values.tls.serverSecret }}
    - { name: http, port: 8000, targetPort: http }
    {{- end }}
{{- if .Values.gateway.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "triton-vllm.labels" (list . "gateway") | nindent 4 }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector: {{- include "triton-vllm.selector" (list . "gateway") | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.gateway.service.port }}, targetPort: http }
    - { name: grpc, port: {{ .Values.gateway.service.grpcPort }}, targetPort: grpc }
{{- end }}
