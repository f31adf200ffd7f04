# Values for the prometheus-adapter chart. They give Kubernetes the queue depth that our chart's
# autoscaler reads: waiting requests per pod, over all its models, averaged over a minute.
rules:
  custom:
    - seriesQuery: 'vllm:num_requests_waiting{namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      name:
        matches: ^.*$
        as: vllm_requests_waiting
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
