"""A model's files, and the machine that it runs on."""
