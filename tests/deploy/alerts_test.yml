# For `promtool test rules`: each alert fires on its fault, and not on the harmless look-alike.
rule_files: [../../deploy/chart/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: one replica is lost, then the other
    interval: 1m
    input_series:
      - { series: 'up{job="triton-vllm",instance="a"}', values: 0x60 }
      - { series: 'up{job="triton-vllm",instance="b"}', values: 1x29 0x30 }
    alert_rule_test:
      - { alertname: TritonVLLMReplicaDown, eval_time: 15m }
      - alertname: TritonVLLMReplicaDown
        eval_time: 21m
        exp_alerts:
          - exp_labels: { severity: warning, job: triton-vllm, instance: a }
            exp_annotations: { summary: a does not answer on its metrics port. }
      - { alertname: TritonVLLMNoReplica, eval_time: 29m }
      - alertname: TritonVLLMNoReplica
        eval_time: 36m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No replica answers. }

  - name: there is no pod to scrape
    interval: 1m
    input_series:
      - { series: 'up{job="other"}', values: 1x10 }
    alert_rule_test:
      - alertname: TritonVLLMNoReplica
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, job: triton-vllm }
            exp_annotations: { summary: No replica answers. }

  - name: a model is down only when all its engines stay down
    interval: 1m
    input_series:
      - { series: 'triton_vllm:engine_healthy{model="lost",instance="a"}', values: 0x10 }
      - { series: 'triton_vllm:engine_healthy{model="covered",instance="a"}', values: 0x10 }
      - { series: 'triton_vllm:engine_healthy{model="covered",instance="b"}', values: 1x10 }
      - { series: 'triton_vllm:engine_healthy{model="rebuilding",instance="a"}', values: 1x4 0x5 }
    alert_rule_test:
      - alertname: TritonVLLMModelDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: critical, model: lost }
            exp_annotations: { summary: No replica has a working engine for lost. }

  - name: two rebuilds pass and three do not
    interval: 1m
    input_series:
      - { series: 'triton_vllm:engine_restarts_total{model="m",instance="a"}', values: 0x9 1x4 2x4 3x10 }
      - { series: 'triton_vllm:engine_restarts_total{model="m",instance="b"}', values: 0x9 1x4 2x15 }
    alert_rule_test:
      - alertname: TritonVLLMEngineKeepsDying
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, model: m, instance: a }
            exp_annotations:
              summary: The engine of m on a was rebuilt three times or more in 30 minutes.

  - name: only the server's own errors count
    interval: 1m
    input_series:
      - { series: 'vllm:e2e_request_latency_seconds_count{model="failing"}', values: 0+90x20 }
      - { series: 'triton_vllm:request_errors_total{model="failing",code="INTERNAL"}', values: 0+10x20 }
      - { series: 'vllm:e2e_request_latency_seconds_count{model="fine"}', values: 0+99x20 }
      - { series: 'triton_vllm:request_errors_total{model="fine",code="UNAVAILABLE"}', values: 0+1x20 }
      - { series: 'triton_vllm:request_errors_total{model="fine",code="INVALID_ARGUMENT"}', values: 0+500x20 }
    alert_rule_test:
      - alertname: TritonVLLMServerErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: critical, model: failing }
            exp_annotations: { summary: More than 5% of the requests for failing fail in the server. }

  - name: lasting overload, not one burst
    interval: 1m
    input_series:
      - { series: 'triton_vllm:request_errors_total{model="full",code="RESOURCE_EXHAUSTED"}', values: 0+5x10 }
      - { series: 'triton_vllm:request_errors_total{model="burst",code="RESOURCE_EXHAUSTED"}', values: 0 900x10 }
    alert_rule_test:
      - alertname: TritonVLLMRefusingWork
        eval_time: 7m
        exp_alerts:
          - exp_labels: { severity: warning, model: full }
            exp_annotations: { summary: full is overloaded and refuses requests. }

  - name: a full cache matters only while requests wait
    interval: 1m
    input_series:
      - { series: 'vllm:kv_cache_usage_perc{model="m",instance="a"}', values: 0.99x20 }
      - { series: 'vllm:num_requests_waiting{model="m",instance="a"}', values: 4x20 }
      - { series: 'vllm:kv_cache_usage_perc{model="m",instance="b"}', values: 0.99x20 }
      - { series: 'vllm:num_requests_waiting{model="m",instance="b"}', values: 0x20 }
    alert_rule_test:
      - alertname: TritonVLLMCacheFull
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, model: m, instance: a }
            exp_annotations: { summary: Requests for m on a wait for room in the KV cache. }

  - name: slow first tokens
    interval: 1m
    input_series:
      - { series: 'vllm:time_to_first_token_seconds_bucket{model="slow",le="5"}', values: 0+80x20 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{model="slow",le="10"}', values: 0+100x20 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{model="slow",le="+Inf"}', values: 0+100x20 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{model="quick",le="5"}', values: 0+99x20 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{model="quick",le="10"}', values: 0+100x20 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{model="quick",le="+Inf"}', values: 0+100x20 }
    alert_rule_test:
      - alertname: TritonVLLMSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, model: slow }
            exp_annotations:
              summary: One request in 20 for slow waits over 5 seconds for its first token.
