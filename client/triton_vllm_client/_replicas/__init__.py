"""Which servers there are, how each is doing, and which one gets a request."""
