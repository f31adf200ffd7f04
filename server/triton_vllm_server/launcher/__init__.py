"""`llm-server`: finds or builds a runtime, then starts and supervises Triton."""
