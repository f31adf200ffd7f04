"""What a saved model or adapter carries beside its weights. It is honoured, or refused by name."""
