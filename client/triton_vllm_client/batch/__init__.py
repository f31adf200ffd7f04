"""`llm-client`: run a model over a file of prompts, and lose nothing."""
