"""`llm-client`: run a model over a file of prompts, and lose nothing."""

LEAST_CONCURRENCY = 512
"""The rows that a job keeps open, unless it is told otherwise."""
