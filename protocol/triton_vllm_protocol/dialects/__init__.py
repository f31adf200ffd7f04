"""One codec for each HTTP route: from a body to a typed request, and from its events to bytes."""
