"""Triton's own gRPC service, with the gateway's keys, limits, names and hand-over."""
