"""Triton's own inference routes, for any of its models."""
