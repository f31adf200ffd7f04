"""From finished rows to a results file that survives any interruption."""
