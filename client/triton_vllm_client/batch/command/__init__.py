"""`llm-client`: its flags and signals, around a job."""
