"""Runs vLLM's model on our kernels: `traces` reads its operations, and `runner` takes steps."""
