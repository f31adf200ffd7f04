"""The engine in a process of its own. `proxy` runs in the stub, and imports no vLLM."""
