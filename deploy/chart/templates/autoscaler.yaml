{{- if .Values.autoscaling.enabled }}
{{- $name := include "triton-vllm.name" . }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}-server
  labels: {{- include "triton-vllm.labels" (list . "server") | nindent 4 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-server }
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: { name: vllm_requests_waiting }
        target: { type: AverageValue, averageValue: "{{ .Values.autoscaling.waitingRequests }}" }
  behavior:
    # A new replica takes minutes to help, and the queue keeps asking for more meanwhile.
    scaleUp:
      policies: [{ type: Percent, value: 100, periodSeconds: 300 }]
    # An empty queue does not show how much room is left, so give up one replica at a time.
    scaleDown:
      stabilizationWindowSeconds: {{ .Values.autoscaling.scaleDownAfterSeconds }}
      policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
{{- end }}
