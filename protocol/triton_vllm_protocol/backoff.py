"""How long to pause before another try, wherever something is restarted or reconnected."""


def backoff(failures: int, first: float, longest: float = 60) -> float:
    """Nothing before any failure, `first` seconds after one, and then twice as long each time."""
    return float(min(first * 2 ** min(failures - 1, 20), longest)) if failures > 0 else 0.0
