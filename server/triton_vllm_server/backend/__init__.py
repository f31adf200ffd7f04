"""The code that runs inside Triton's Python stub. `model.py` is its entry point."""
