"""Which tokens to draft, and how many of them pay. This module needs no vLLM, and does no I/O.

A draft's *worth* is the chance that it is accepted, with all before it. It pays if that is more
than what a row of the step yields anyway.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, TypeVar

MOST_DRAFTS: Final = 24
"""Of one request, in one step."""
MOST_DRAFT_ROWS: Final = 64
"""Of all requests together."""

Draft = tuple[int, float]
"""A token, and its worth."""
_Key = TypeVar("_Key")

_PRIORS: Final = {1: 0.12, 2: 0.28, 3: 0.4, 4: 0.5, 5: 0.6, 6: 0.68, 7: 0.75, 8: 0.88}
"""That a repetition of so many tokens goes on."""
_LONG: Final = max(_PRIORS)
_SOUGHT: Final = (_LONG, 4, 2, 1)
_FASTEST_LEARNING, _SLOWEST_LEARNING = 4, 32  # in trials


class Chance:
    """A running estimate, which starts from a prior and follows the latest trials."""

    __slots__ = ("_trials", "value")

    def __init__(self, prior: float) -> None:
        self.value, self._trials = prior, _FASTEST_LEARNING

    def learn(self, is_hit: bool) -> None:
        self.value += (is_hit - self.value) / self._trials
        self._trials += self._trials < _SLOWEST_LEARNING


class Repetitions:
    """Guesses that one request's text goes on as it did the last time that it ended so.

    Every guess is judged by the next token, also one that was not drafted. So learning is free.
    """

    def __init__(self, tokens: Iterable[int]) -> None:
        self._text = "".join(map(chr, tokens))  # a character a token, for a fast search
        self._source = self._matched = 0
        self._chances = {length: Chance(prior) for length, prior in _PRIORS.items()}

    def __len__(self) -> int:
        return len(self._text)

    def extend(self, tokens: Iterable[int]) -> None:
        for token in map(chr, tokens):
            self._text += token
            if self._matched:
                is_hit = self._text[self._source] == token
                self._chances[min(self._matched, _LONG)].learn(is_hit)
                self._source, self._matched = self._source + 1, (self._matched + 1) * is_hit

    def drafts(self, floor: float) -> Iterator[Draft]:
        if self._matched < _LONG:
            self._search(floor)
        worth = 1.0
        for ahead in range(MOST_DRAFTS if self._matched else 0):
            worth *= self._chances[min(self._matched + ahead, _LONG)].value
            if worth <= floor or self._source + ahead == len(self._text):
                return
            yield ord(self._text[self._source + ahead]), worth

    def _search(self, floor: float) -> None:
        text = self._text
        for length in _SOUGHT:
            is_hopeless = 2 * _PRIORS[length] < floor
            if length <= self._matched or is_hopeless:
                return
            if (found := text.rfind(text[-length:], 0, -1)) >= 0:
                self._source, self._matched = found + length, length
                return


def floor_of_worth(due: int, overhead: float) -> float:
    """Of a draft that could pay in a step of `due` rows."""
    return _weighed(due) / (_weighed(due) + overhead)


def _weighed(due: int) -> float:
    """The others count three times, since they wait for a draft and gain nothing by it."""
    return 3.0 * due - 2 if due else 1.0


def paying(
    offers: Mapping[_Key, Sequence[Draft]], due: int, overhead: float, room: int
) -> dict[_Key, list[int]]:
    """The drafts that make a step of `due` rows yield most for its time. Worths must descend."""
    chains = ([(worth, key, token) for token, worth in offers[key]] for key in offers)
    best_first = heapq.merge(*chains, key=lambda each: -each[0])
    chosen: dict[_Key, list[int]] = {}
    tokens, rows = _weighed(due), _weighed(due) + overhead
    for worth, key, token in itertools.islice(best_first, max(room, 0)):
        if worth <= tokens / rows:
            break
        chosen.setdefault(key, []).append(token)
        tokens, rows = tokens + worth, rows + 1
    return chosen
