{{- if .Values.gateway.enabled }}
{{- $name := include "triton-vllm.name" . }}
{{- $self := list . "gateway" }}
{{- $gateway := .Values.gateway }}
{{- $tls := .Values.tls }}
{{- $leaveSeconds := include "triton-vllm.leaveSeconds" . }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $gateway.httpsSecret) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "triton-vllm.labels" $self | nindent 4 }}
spec:
  replicas: {{ $gateway.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "triton-vllm.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "triton-vllm.labels" $self | nindent 8 }}
      annotations:
        checksum/keys: {{ join "," $gateway.apiKeys | sha256sum | quote }}
    spec:
      {{- include "triton-vllm.pod" $self | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $leaveSeconds .Values.server.drainSeconds 20 }}
      containers:
        - name: gateway
          image: {{ quote $gateway.image }}
          args:
            - llm-gateway
            - --host=0.0.0.0
            - --grpc-port=9001
            - --url={{ $name }}-replicas.{{ .Release.Namespace }}.svc:8001
            - --deployment={{ .Release.Namespace }}/{{ $name }}
            - --shutdown-timeout={{ .Values.server.drainSeconds }}
            {{- if $tls.serverSecret }}
            - --tls-ca=/etc/server-ca/ca.crt
            - {{ printf "--tls-server-name=%s" ($tls.serverName | default (printf "%s-server" $name)) | quote }}
            {{- end }}
            {{- if $tls.clientSecret }}
            - --tls-cert=/etc/tls/tls.crt
            - --tls-key=/etc/tls/tls.key
            {{- end }}
            {{- if $gateway.httpsSecret }}
            - --https-cert=/etc/https/tls.crt
            - --https-key=/etc/https/tls.key
            {{- end }}
            {{- range $gateway.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- if not $gateway.allowAnonymous }}
            - name: TRITON_VLLM_API_KEYS
              valueFrom:
                secretKeyRef:
                  name: {{ $gateway.apiKeysSecret | default (printf "%s-api-keys" $name) | quote }}
                  key: keys
            {{- end }}
            {{- with $gateway.databaseSecret }}
            - name: TRITON_VLLM_DATABASE
              valueFrom:
                secretKeyRef: { name: {{ quote . }}, key: url }
            {{- end }}
            {{- with .Values.uploadSecret }}
            - name: TRITON_VLLM_UPLOAD_SECRET
              valueFrom:
                secretKeyRef: { name: {{ quote . }}, key: secret }
            {{- end }}
          ports:
            - { name: http, containerPort: 9000 }
            - { name: grpc, containerPort: 9001 }
          # Not /health: with no server ready, callers should get the gateway's 503, not a
          # refused connection.
          readinessProbe:
            httpGet: { path: /health/live, port: http, scheme: {{ $scheme }} }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health/live, port: http, scheme: {{ $scheme }} }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: { command: [sleep, {{ quote $leaveSeconds }}] }
          resources: {{ toJson $gateway.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            {{- if $tls.serverSecret }}
            - { name: server-ca, mountPath: /etc/server-ca, readOnly: true }
            {{- end }}
            {{- if $tls.clientSecret }}
            - { name: tls, mountPath: /etc/tls, readOnly: true }
            {{- end }}
            {{- if $gateway.httpsSecret }}
            - { name: https, mountPath: /etc/https, readOnly: true }
            {{- end }}
      volumes:
        - { name: tmp, emptyDir: { sizeLimit: 6Gi } } # an upload waits here until it is whole
        {{- with $tls.serverSecret }}
        - name: server-ca
          secret:
            secretName: {{ quote . }}
            items: [{ key: ca.crt, path: ca.crt }] # never the server's key
        {{- end }}
        {{- with $tls.clientSecret }}
        - name: tls
          secret: { secretName: {{ quote . }} }
        {{- end }}
        {{- with $gateway.httpsSecret }}
        - name: https
          secret: { secretName: {{ quote . }} }
        {{- end }}
{{- end }}
