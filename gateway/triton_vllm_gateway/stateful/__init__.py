"""OpenAI's routes that keep data: files, batches and responses."""
