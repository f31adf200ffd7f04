"""What runs in each engine step. It is decided in vLLM's core process."""
