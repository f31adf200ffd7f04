"""Adds a job's rows up to a report, in memory that does not grow with them."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Final

from msgspec import Struct

from triton_vllm_client.batch.scoring.chance import holm, mcnemar, wilson_interval
from triton_vllm_client.batch.scoring.expectations import FAILED

_MOST_CONFUSIONS: Final = 100_000  # with more, the answers are free text and get no tables
_LONGEST_LABEL: Final = 1024
_LEVEL: Final = 0.05


class LabelScore(Struct, frozen=True):
    label: str
    rows: int  # that expect it
    precision: float | None  # None if it was never given
    recall: float
    f1: float


class Confusion(Struct, frozen=True):
    expected: str
    given: str
    rows: int


class Score(Struct, frozen=True):
    field: str  # of the schema, or else the column
    adapter: str | None
    rows: int
    right: int
    failed: int  # rows without an answer, which count as wrong
    accuracy: float
    interval: tuple[float, float]  # Wilson's, at 95%
    labels: list[LabelScore]
    confusions: list[Confusion]  # the commonest first


class Comparison(Struct, frozen=True):
    field: str
    adapter: str | None
    against: str | None
    gained: int  # rows on which only `adapter` is right
    lost: int
    difference: float  # of their accuracies
    p_value: float  # McNemar's exact test, with Holm's correction
    could_be_chance: bool


class Report(Struct, frozen=True, kw_only=True):
    format_version: int = 1
    scores: list[Score]
    comparisons: list[Comparison]


class _Tally:
    def __init__(self) -> None:
        self.rows = self.right = self.failed = 0
        self._pairs: Counter[tuple[str, str]] | None = Counter()

    def add(self, expected: str, given: str) -> bool:
        self.rows += 1
        self.right += expected == given
        self.failed += given is FAILED
        if self._pairs is not None:
            self._pairs[expected, given] += 1
            if len(self._pairs) > _MOST_CONFUSIONS or len(expected + given) > 2 * _LONGEST_LABEL:
                self._pairs = None
        return expected == given

    def score(self, field: str, adapter: str | None) -> Score:
        pairs, wanted, said = self._pairs or Counter(), Counter[str](), Counter[str]()
        for (expected, given), count in pairs.items():
            wanted[expected] += count
            said[given] += count
        labels = [
            LabelScore(
                label,
                count,
                pairs[label, label] / said[label] if said[label] else None,
                pairs[label, label] / count,
                2 * pairs[label, label] / (count + said[label]),
            )
            for label, count in sorted(wanted.items())
        ]
        wrong = [Confusion(*pair, n) for pair, n in pairs.most_common() if pair[0] != pair[1]]
        figures = (self.right / self.rows, wilson_interval(self.right, self.rows))
        return Score(field, adapter, self.rows, self.right, self.failed, *figures, labels, wrong)


def report_of(
    rows: Iterable[Sequence[Iterable[tuple[str, str, str]]]], adapters: Sequence[str | None]
) -> Report:
    """A row has each adapter's `Expectations.pairs`."""
    names = [each or None for each in adapters]
    rivals = list(itertools.combinations(range(len(names)), 2))
    tallies = defaultdict[str, list[_Tally]](lambda: [_Tally() for _ in names])
    wins = Counter[tuple[str, int, int]]()
    for row in rows:
        for answers in zip(*row, strict=True):
            own = tallies[field := answers[0][0]]
            right = [tally.add(*each[1:]) for tally, each in zip(own, answers, strict=True)]
            wins.update(
                (field, *((b, a) if right[b] else (a, b)))
                for a, b in rivals
                if right[a] != right[b]
            )
    matches = [(f, a, b, wins[f, b, a], wins[f, a, b]) for f in tallies for a, b in rivals]
    chances = holm([mcnemar(gained, lost) for *_, gained, lost in matches])
    return Report(
        scores=[
            t.score(f, name) for f in tallies for t, name in zip(tallies[f], names, strict=True)
        ],
        comparisons=[
            Comparison(
                f, names[b], names[a], up, down, (up - down) / tallies[f][0].rows, p, p > _LEVEL
            )
            for (f, a, b, up, down), p in zip(matches, chances, strict=True)
        ],
    )
