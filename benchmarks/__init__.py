"""Measurements. Each module or package here runs with `python -m benchmarks.NAME`."""
