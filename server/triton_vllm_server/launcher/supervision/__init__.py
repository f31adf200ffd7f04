"""Keeps Triton and the gateway running: their processes, probes and logs."""
