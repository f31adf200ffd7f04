"""From a prompt to its tokens."""
