"""gRPC connections to one model on one server."""
