apiVersion: v2
name: triton-vllm
description: vLLM on NVIDIA's Triton Inference Server, with an HTTP gateway
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
