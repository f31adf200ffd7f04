"""All network I/O: `base` is the seam, and the rest implements it over gRPC."""
