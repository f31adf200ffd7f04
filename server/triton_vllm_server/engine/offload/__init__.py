"""Keeps one request's work from holding the event loop that all requests share. Needs no vLLM."""
