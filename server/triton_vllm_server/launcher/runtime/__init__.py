"""Where `tritonserver` and vLLM come from."""
