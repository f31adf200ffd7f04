apiVersion: 1
providers:
  - name: triton-vllm
    type: file
    options:
      path: /etc/grafana/dashboards
