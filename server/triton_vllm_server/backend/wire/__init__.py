"""From tensors to requests, and from events back to tensors."""
