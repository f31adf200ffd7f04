"""A call from its first attempt to its result."""
