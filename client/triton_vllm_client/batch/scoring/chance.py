"""How much of a score may be luck."""

import math
from typing import Final

_Z: Final = 1.959964  # for 95%


def wilson_interval(right: int, rows: int) -> tuple[float, float]:
    centre = (right + _Z**2 / 2) / (rows + _Z**2)
    half = _Z * math.sqrt(right * (rows - right) / rows + _Z**2 / 4) / (rows + _Z**2)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def mcnemar(gained: int, lost: int) -> float:
    """The exact chance of so uneven a split of the rows on which two models differ."""
    count = gained + lost
    each_way = math.lgamma(count + 1) - count * math.log(2)
    ways = (math.lgamma(k + 1) + math.lgamma(count - k + 1) for k in range(min(gained, lost) + 1))
    return min(2 * sum(math.exp(each_way - each) for each in ways), 1.0)


def holm(chances: list[float]) -> list[float]:
    """Among many comparisons one stands out by luck, so each must clear a higher bar."""
    adjusted, floor = chances.copy(), 0.0
    for rank, at in enumerate(sorted(range(len(chances)), key=chances.__getitem__)):
        adjusted[at] = floor = max(floor, min((len(chances) - rank) * chances[at], 1.0))
    return adjusted
