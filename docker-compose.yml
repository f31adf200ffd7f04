# docker compose up                                     a GPU server and the gateway
# docker compose --profile cpu up                       the same without a GPU
# docker compose --profile gpu --profile monitoring up  with Prometheus and Grafana (or `cpu`)
#
# Ports are published on loopback only. docs/deploy.md lists the variables.
name: triton-vllm

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  cap_drop: [ALL]

x-server: &server
  <<: *service
  pull_policy: build
  command:
    - llm-server
    - --host=0.0.0.0
    - --drain-timeout=120
    - --model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  environment: [HF_TOKEN, TRITON_VLLM_UPLOAD_SECRET]
  ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001", "127.0.0.1:8002:8002"]
  volumes: ["model-cache:/cache"]
  shm_size: 8gb # Triton's stub and NCCL use /dev/shm
  init: true # reaps a dead engine's children
  stop_grace_period: 180s
  healthcheck:
    # Triton's own health routes answer 200 while the engine is dead, so ask the backend.
    test: [CMD, llm-server, --check]
    start_period: 30m # the first start downloads the model
    interval: 10s
    timeout: 15s
    retries: 3

services:
  server:
    <<: *server
    profiles: ["", gpu] # the empty name selects it when no profile is given
    image: triton-vllm:0.1.0
    build: { context: ., dockerfile: deploy/Dockerfile }
    ulimits: { memlock: -1, stack: 67108864 }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  server-cpu:
    <<: *server
    profiles: [cpu]
    image: triton-vllm-cpu:0.1.0
    build: { context: ., dockerfile: deploy/Dockerfile.cpu }
    platform: linux/amd64
    networks:
      default:
        aliases: [server]

  gateway:
    <<: *service
    pull_policy: build
    image: triton-vllm-gateway:0.1.0
    build: { context: ., dockerfile: deploy/Dockerfile.gateway }
    command:
      - llm-gateway
      - --host=0.0.0.0
      - --grpc-port=9001
      - --url=server:8001
      - --shutdown-timeout=120
      - --deployment=compose # so that stored data outlasts a change of model
      - --allowed-host=gateway # so that without keys, it answers to no other name
    environment: [TRITON_VLLM_API_KEYS, TRITON_VLLM_DATABASE, TRITON_VLLM_UPLOAD_SECRET]
    ports: ["127.0.0.1:9000:9000", "127.0.0.1:9001:9001"]
    volumes: ["gateway-data:/data", /tmp] # an upload waits in /tmp until it is whole
    read_only: true
    stop_grace_period: 140s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import sys, urllib.request; urllib.request.urlopen(sys.argv[1])
        - http://127.0.0.1:9000/health
      interval: 10s
      timeout: 15s
      start_period: 1m
    depends_on:
      server: { condition: service_healthy, required: false }
      server-cpu: { condition: service_healthy, required: false }

  prometheus:
    <<: *service
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/chart/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    profiles: [monitoring]
    image: grafana/grafana:12.1.1
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone may look, and there is no account whose default password could be left in place.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/triton-vllm.json
    volumes:
      - ./deploy/compose/grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/compose/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/triton-vllm.yml:ro
      - ./deploy/chart/monitoring/dashboard.json:/etc/grafana/dashboards/triton-vllm.json:ro

volumes:
  gateway-data:
  model-cache:
  prometheus:
