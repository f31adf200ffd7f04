"""What vLLM needs to run well on a CPU."""
