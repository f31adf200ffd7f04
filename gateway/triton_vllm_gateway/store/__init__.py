"""The database, and what all that is stored there has in common."""
