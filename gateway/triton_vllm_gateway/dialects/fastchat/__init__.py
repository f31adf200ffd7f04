"""A FastChat model worker for every model and adapter."""
