"""How far one caller can starve or stall another, here and under `vllm serve`."""
