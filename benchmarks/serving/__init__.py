"""Compare our serving path with the bare engine and `vllm serve`, in one run."""
