"""A request from its admission to its one ending, and the engine that serves it."""
