"""vLLM's own HTTP handlers, as a way to render a request and its answer."""
