"""Which of vLLM's parsers read a model's tool calls and reasoning."""
