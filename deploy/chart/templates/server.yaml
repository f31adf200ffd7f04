{{- $name := include "triton-vllm.name" . }}
{{- $self := list . "server" }}
{{- $server := .Values.server }}
{{- $leaveSeconds := include "triton-vllm.leaveSeconds" . }}
{{- $resources := deepCopy $server.resources }}
{{- if $server.gpus }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" (int $server.gpus))) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-server
  labels: {{- include "triton-vllm.labels" $self | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $server.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add $server.startupSeconds 1200 }} # the image is large, too
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ toJson $server.rollingUpdate }}
  selector:
    matchLabels: {{- include "triton-vllm.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "triton-vllm.labels" $self | nindent 8 }}
      annotations: {{ toJson (merge (dict "checksum/token" (sha256sum $server.hubToken)) $server.podAnnotations) }}
    spec:
      {{- include "triton-vllm.pod" $self | nindent 6 }}
      {{- with $server.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      shareProcessNamespace: true # so that the pause process reaps a dead engine's children
      terminationGracePeriodSeconds: {{ add $leaveSeconds $server.drainSeconds 60 }}
      containers:
        - name: server
          image: {{ quote $server.image }}
          # Not `command`, which would skip the entry point of NVIDIA's image.
          args:
            - llm-server
            - --host=0.0.0.0
            - --drain-timeout={{ $server.drainSeconds }}
            {{- range $server.models }}
            - {{ printf "--model=%s" . | quote }}
            {{- end }}
            {{- if .Values.tls.serverSecret }}
            - --tls-cert=/etc/tls/tls.crt
            - --tls-key=/etc/tls/tls.key
            - --tls-ca=/etc/tls/ca.crt
            {{- end }}
            {{- if .Values.tls.clientSecret }}
            - --tls-client-ca=/etc/tls/ca.crt
            {{- end }}
            {{- range $server.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- if or $server.hubToken $server.hubTokenSecret }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ $server.hubTokenSecret | default (printf "%s-hub-token" $name) | quote }}
                  key: token
            {{- end }}
            {{- with .Values.uploadSecret }}
            - name: TRITON_VLLM_UPLOAD_SECRET
              valueFrom:
                secretKeyRef: { name: {{ quote . }}, key: secret }
            {{- end }}
            {{- range $server.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: 8001 }
            - { name: http, containerPort: 8000 }
            - { name: metrics, containerPort: 8002 }
          # Triton's own health routes answer 200 while the engine is dead, so ask the backend.
          startupProbe:
            exec: { command: [llm-server, --check] }
            periodSeconds: 10
            timeoutSeconds: 15
            failureThreshold: {{ div (add $server.startupSeconds 9) 10 }}
          readinessProbe:
            exec: { command: [llm-server, --check] }
            periodSeconds: 5
            timeoutSeconds: 15
            failureThreshold: 2
          # This passes while an engine is rebuilt. It fails while llm-server replaces Triton,
          # so it waits as long as for a first start.
          livenessProbe:
            exec: { command: [llm-server, --check, --live] }
            periodSeconds: 30
            timeoutSeconds: 15
            failureThreshold: {{ div (add $server.startupSeconds 29) 30 }}
          lifecycle:
            preStop:
              exec: { command: [sleep, {{ quote $leaveSeconds }}] }
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shared-memory, mountPath: /dev/shm }
            {{- if .Values.tls.serverSecret }}
            - { name: tls, mountPath: /etc/tls, readOnly: true }
            {{- end }}
            {{- range $server.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: cache
          {{- if or .Values.modelCache.persistent .Values.modelCache.existingClaim }}
          persistentVolumeClaim:
            claimName: {{ .Values.modelCache.existingClaim | default (printf "%s-cache" $name) | quote }}
          {{- else }}
          emptyDir: { sizeLimit: {{ .Values.modelCache.size }} }
          {{- end }}
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: {{ $server.sharedMemory }} }
        {{- with .Values.tls.serverSecret }}
        - name: tls
          secret: { secretName: {{ quote . }} }
        {{- end }}
        {{- range $server.volumes }}
        - {{ toJson . }}
        {{- end }}
