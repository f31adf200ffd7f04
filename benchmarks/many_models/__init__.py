"""Ten models on demand within one budget, under random traffic and kills."""
