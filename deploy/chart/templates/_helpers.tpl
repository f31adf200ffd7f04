{{/* Short enough for the longest suffix within a DNS label's 63 characters. */}}
{{- define "triton-vllm.name" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{/* These two take (list $ COMPONENT). */}}
{{- define "triton-vllm.selector" -}}
app.kubernetes.io/name: {{ (first .).Chart.Name }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "triton-vllm.labels" -}}
{{ include "triton-vllm.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* What both kinds of pod share. Takes (list $ COMPONENT). */}}
{{- define "triton-vllm.pod" -}}
{{- $values := get (first .).Values (last .) -}}
automountServiceAccountToken: false
# A Service named vllm would otherwise set VLLM_PORT, which vLLM reads.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "triton-vllm.selector" . | nindent 8 }}
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ toJson $values.nodeSelector }}
affinity: {{ toJson $values.affinity }}
tolerations: {{ toJson $values.tolerations }}
{{- end -}}

{{/* Time for Services to stop sending new connections to a pod before it is told to end. */}}
{{- define "triton-vllm.leaveSeconds" -}}5{{- end -}}
