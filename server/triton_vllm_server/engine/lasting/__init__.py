"""Blocks of the KV cache that outlive their engine."""
