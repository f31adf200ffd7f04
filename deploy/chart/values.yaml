# A value named `...Secret` is the name of a Secret in the release's namespace.

imagePullSecrets: []

server:
  image: triton-vllm:0.1.0 # deploy/Dockerfile, or deploy/Dockerfile.cpu with `gpus: 0`
  replicas: 2 # ignored while autoscaling is on

  # Hugging Face ids or folders. Or leave this empty, mount a model repository with `volumes`,
  # and pass --model-repository in `args`.
  models: [HuggingFaceTB/SmolLM2-135M-Instruct]
  args: [] # further llm-server flags
  env: []

  hubToken: "" # for gated models; or:
  hubTokenSecret: "" # with the key `token`

  gpus: 1 # a replica
  resources:
    requests: { cpu: "4", memory: 16Gi }
  sharedMemory: 8Gi # Triton's stub and NCCL use /dev/shm; it counts as the pod's memory

  startupSeconds: 1800 # to download and load the models
  drainSeconds: 120 # for open requests when a pod is stopped

  # A rolling update needs room for one more pod. Without a spare GPU, swap the two numbers.
  rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  maxDisrupted: 1 # pods that a node drain may take at once

  volumes: []
  volumeMounts: []
  podAnnotations: {}
  runtimeClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }

# Downloaded weights and compiled kernels. By default each pod has its own, for as long as it lives.
modelCache:
  persistent: false # one volume for all replicas, which `helm uninstall` keeps
  size: 300Gi # two revisions of a 70B model in 16 bits, 132Gi each
  storageClass: ""
  accessMode: ReadWriteMany
  existingClaim: ""

autoscaling: # needs the metric that deploy/prometheus-adapter.yaml defines
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  waitingRequests: 8 # the queue depth to keep, a replica
  scaleDownAfterSeconds: 600

gateway:
  enabled: true
  image: triton-vllm-gateway:0.1.0 # deploy/Dockerfile.gateway
  replicas: 2
  args: [] # further llm-gateway flags

  # Set one of these three.
  apiKeys: []
  apiKeysSecret: "" # with the key `keys`, comma-separated
  allowAnonymous: false

  # With the key `url`: postgresql://USER:PASSWORD@HOST:PORT/NAME. Without it there are no named
  # keys, usage, batches or stored responses, since the pods have no disk to write to.
  databaseSecret: ""

  httpsSecret: "" # with tls.crt and tls.key
  service: { type: ClusterIP, port: 9000, grpcPort: 9001 }
  resources:
    requests: { cpu: "1", memory: 256Mi }
  nodeSelector: {}
  affinity: {}
  tolerations: []

# A Secret with the key `secret`, of at least 16 characters. With it, and a database, the gateways
# can give the servers uploaded adapters.
uploadSecret: ""

# TLS on the server's gRPC port. Both Secrets hold tls.crt, tls.key and ca.crt, as cert-manager's do.
tls:
  serverSecret: ""
  clientSecret: "" # the gateway's certificate; with it, the server demands one of every caller
  serverName: "" # in the server's certificate; by default the server Service's name

# The server checks no keys, so only the gateway and these peers may reach it.
networkPolicy:
  enabled: true
  clients: [] # NetworkPolicy peers that may use gRPC and Triton's HTTP port
  scrapers: [{ namespaceSelector: {} }] # and those that may read the metrics

monitoring:
  prometheusOperator: false # a PodMonitor and a PrometheusRule
  labels: {} # that your Prometheus selects them by
  grafanaDashboard: false # a ConfigMap for Grafana's sidecar
