"""One load generator per contender. Each runs in a process of its own; see `worker`."""
