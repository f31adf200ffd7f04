"""What every route shares: routing, keys, bodies, streams and errors."""
