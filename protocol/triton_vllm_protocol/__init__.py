"""What the server and its clients agree on: tensors, messages, limits and errors."""
