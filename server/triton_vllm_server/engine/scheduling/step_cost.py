"""How long a step takes, and so how large a shared one may be. This module needs no vLLM."""

from typing import Final

GOAL_SECONDS: Final = 0.1
"""For a step that callers share."""
POOLING_GOAL_SECONDS: Final = 0.02
"""A query to embed is one step's work, so it would wait far longer than it runs."""
LONGEST_SECONDS: Final = 0.5
"""It may take up to this long, where shorter ones would waste over a twentieth of the engine."""
_ROWS_AN_OVERHEAD: Final = 20
_FEWEST_ROWS: Final = 16
_USUAL_OVERHEAD, _LEAST_OVERHEAD, _MOST_OVERHEAD = 8.0, 1.0, 1024.0
_FORGETTING: Final = 1.02
_SMOOTHING, _GREATEST_SURPRISE = 0.5, 3.0  # so that one pause of the machine does little


class StepCost:
    """A step takes as long as its rows and `overhead` more, which is mostly reading the weights."""

    def __init__(self, shared_rows: int = 0, goal: float = GOAL_SECONDS) -> None:
        """A shared step reads so many until one has been measured."""
        self._goal = goal
        self.overhead, self.shared_rows = _USUAL_OVERHEAD, shared_rows
        self._quickest: dict[int, tuple[float, int]] = {}  # of late, by the magnitude of its rows
        self._row_seconds = goal / (shared_rows + _USUAL_OVERHEAD)

    def learn(self, rows: int, seconds: float) -> None:
        before, rows_before = self._quickest.get(size := rows.bit_length(), (seconds, rows))
        self._quickest[size] = min((seconds, rows), (before * _FORGETTING, rows_before))
        short, few = self._quickest[min(self._quickest)]
        long, many = self._quickest[max(self._quickest)]
        if many >= few + max(few, _USUAL_OVERHEAD):
            overhead = short * (many - few) / max(long - short, 1e-9) - few
            self.overhead = min(max(overhead, _LEAST_OVERHEAD), _MOST_OVERHEAD)

    def learn_of_reading(self, rows: int, seconds: float) -> None:
        """By the latest steps, since rows cost more deep in a prompt, or with pictures."""
        if 4 * rows < self.shared_rows and seconds < self._goal:
            return  # it tells little of a full step
        surprise = seconds / (rows + self.overhead) / self._row_seconds
        bounded = min(max(surprise, 1 / _GREATEST_SURPRISE), _GREATEST_SURPRISE)
        self._row_seconds *= bounded**_SMOOTHING
        at_the_goal, at_most = (
            each / self._row_seconds - self.overhead for each in (self._goal, LONGEST_SECONDS)
        )
        efficient = min(_ROWS_AN_OVERHEAD * self.overhead, at_most)
        self.shared_rows = int(max(at_the_goal, efficient, self.overhead, _FEWEST_ROWS))
