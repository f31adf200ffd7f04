"""`llm-gateway`: OpenAI's API, `/generate` and FastChat's worker protocol over Triton's models."""
