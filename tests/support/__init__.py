"""What the tests and benchmarks share: models, servers, a plain client and reference answers."""
