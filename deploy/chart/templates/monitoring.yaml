{{- $name := include "triton-vllm.name" . }}
{{- $self := list . "server" }}
{{- $labels := merge (include "triton-vllm.labels" $self | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.prometheusOperator }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  jobLabel: app.kubernetes.io/name # the alert rules select job="triton-vllm"
  selector:
    matchLabels: {{- include "triton-vllm.selector" $self | nindent 6 }}
  podMetricsEndpoints:
    - { port: metrics, interval: 15s }
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "monitoring/alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.grafanaDashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    {{- include "triton-vllm.labels" $self | nindent 4 }}
    grafana_dashboard: "1"
data:
  triton-vllm.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
