"""The Triton backend that runs vLLM, and `llm-server`, which starts it."""
