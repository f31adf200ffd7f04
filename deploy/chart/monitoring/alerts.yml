# Prometheus alert rules, for docker-compose.yml and the chart alike.
# `namespace` is absent outside Kubernetes, where grouping by it changes nothing.
groups:
  - name: triton-vllm
    rules:
      - alert: TritonVLLMReplicaDown
        expr: up{job="triton-vllm"} == 0
        for: 20m # the metrics port opens only once the weights are loaded
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer on its metrics port."

      - alert: TritonVLLMNoReplica
        expr: max by (namespace) (up{job="triton-vllm"}) == 0 or absent(up{job="triton-vllm"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No replica answers.

      - alert: TritonVLLMModelDown
        expr: max by (namespace, model) (triton_vllm:engine_healthy) == 0
        for: 5m # one engine rebuild should not wake anyone
        labels: { severity: critical }
        annotations:
          summary: "No replica has a working engine for {{ $labels.model }}."

      - alert: TritonVLLMEngineKeepsDying
        expr: sum by (namespace, model, instance) (increase(triton_vllm:engine_restarts_total[30m])) > 2.5
        labels: { severity: warning }
        annotations:
          summary: "The engine of {{ $labels.model }} on {{ $labels.instance }} was rebuilt three times or more in 30 minutes."

      - alert: TritonVLLMServerErrors
        # Callers' own mistakes and hang-ups are left out on both sides.
        expr: |
          sum by (namespace, model) (rate(triton_vllm:request_errors_total{code=~"INTERNAL|UNAVAILABLE|FAILED_PRECONDITION"}[5m]))
            > 0.05 * (
              sum by (namespace, model) (rate(vllm:e2e_request_latency_seconds_count[5m]))
              + sum by (namespace, model) (rate(triton_vllm:request_errors_total{code=~"INTERNAL|UNAVAILABLE|FAILED_PRECONDITION"}[5m]))
            )
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "More than 5% of the requests for {{ $labels.model }} fail in the server."

      - alert: TritonVLLMRefusingWork
        expr: sum by (namespace, model) (rate(triton_vllm:request_errors_total{code="RESOURCE_EXHAUSTED"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} is overloaded and refuses requests."

      - alert: TritonVLLMCacheFull
        expr: vllm:kv_cache_usage_perc > 0.95 and vllm:num_requests_waiting > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Requests for {{ $labels.model }} on {{ $labels.instance }} wait for room in the KV cache."

      - alert: TritonVLLMSlowFirstToken
        expr: histogram_quantile(0.95, sum by (namespace, model, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in 20 for {{ $labels.model }} waits over 5 seconds for its first token."
