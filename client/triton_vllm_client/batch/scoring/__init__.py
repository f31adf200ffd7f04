"""`--expected`: how often a finished job was right."""
