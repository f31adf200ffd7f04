{{- /* Rules across values, which values.schema.json would report less clearly. */ -}}
{{- with .Values }}
{{- $keySources := compact (list .gateway.apiKeys .gateway.apiKeysSecret .gateway.allowAnonymous) }}
{{- if and .gateway.enabled (ne (len $keySources) 1) }}
{{- fail "set exactly one of gateway.apiKeys, gateway.apiKeysSecret and gateway.allowAnonymous" }}
{{- end }}
{{- if and .server.hubToken .server.hubTokenSecret }}
{{- fail "set server.hubToken or server.hubTokenSecret, not both" }}
{{- end }}
{{- if and .modelCache.persistent .modelCache.existingClaim }}
{{- fail "set modelCache.persistent or modelCache.existingClaim, not both" }}
{{- end }}
{{- if and (or .tls.clientSecret .tls.serverName) (not .tls.serverSecret) }}
{{- fail "tls.clientSecret and tls.serverName need tls.serverSecret" }}
{{- end }}
{{- if gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- end }}
