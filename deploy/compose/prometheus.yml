global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: triton-vllm # the alert rules select this name
    static_configs:
      - targets: ["server:8002"]
