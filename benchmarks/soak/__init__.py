"""A long run of mixed load, bad input and kills against the real engine."""
