"""A job: its rows become requests, are answered, and are saved."""
