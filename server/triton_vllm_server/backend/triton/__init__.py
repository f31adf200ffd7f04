"""All that needs Triton's stub to run."""
