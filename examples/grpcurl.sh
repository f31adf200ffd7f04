#!/bin/sh
# Asks for one answer: sh examples/grpcurl.sh HOST:PORT PROMPT. In JSON, bytes are Base64.
prompt=$(printf %s "$2" | base64 | tr -d '\n')
grpcurl -plaintext -H "authorization: Bearer $TRITON_VLLM_API_KEY" -d @ \
    "$1" inference.GRPCInferenceService/ModelStreamInfer <<REQUEST
{
  "model_name": "vllm_model",
  "parameters": {"max_tokens": {"int64_param": 8}, "temperature": {"double_param": 0}},
  "inputs": [
    {"name": "text_input", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": ["$prompt"]}}
  ]
}
REQUEST
