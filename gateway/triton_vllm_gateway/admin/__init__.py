"""Managing keys, aliases and adapters from afar."""
