"""A report in words and tables, for a terminal."""

from collections.abc import Iterator, Sequence
from typing import Final

from triton_vllm_client.batch.running.stats import rows
from triton_vllm_client.batch.scoring.report import Comparison, Report, Score
from triton_vllm_client.batch.screens import one_line

_MOST_LABELS: Final = 30
_MOST_CONFUSIONS: Final = 5


def report_text(report: Report) -> str:
    is_compared = bool(report.comparisons)
    parts = ["\n".join(_score(each, is_compared)) for each in report.scores]
    parts += ["\n".join(map(_comparison, report.comparisons))] * is_compared
    return "\n\n".join(parts)


def _score(score: Score, is_compared: bool) -> Iterator[str]:
    (low, high), by = score.interval, f", by {_name(score.adapter)}" * is_compared
    failed = f"; {score.failed:,} failed, and count as wrong" * bool(score.failed)
    yield (
        f"{one_line(score.field, 40)}{by}: {score.accuracy:.1%} right ({score.right:,} of "
        f"{score.rows:,}; 95% interval {low:.1%} to {high:.1%}{failed})"
    )
    if 0 < len(score.labels) <= _MOST_LABELS:
        cells = [
            (one_line(e.label, 40), f"{e.rows:,}", *map(_percent, (e.precision, e.recall, e.f1)))
            for e in score.labels
        ]
        yield from _table([("Label", "Rows", "Precision", "Recall", "F1"), *cells])
    for each in score.confusions[:_MOST_CONFUSIONS]:
        expected, given = (one_line(text, 40) for text in (each.expected, each.given))
        yield f"  {expected} was taken for {given} in {rows(each.rows)}"


def _comparison(match: Comparison) -> str:
    verdict = "could be chance" if match.could_be_chance else "is unlikely to be chance"
    return (
        f"{one_line(match.field, 40)}: {_name(match.adapter)} is {100 * match.difference:+.1f} "
        f"points against {_name(match.against)} ({match.gained:,} rows gained, {match.lost:,} "
        f"lost). That {verdict} (p = {match.p_value:.2g})."
    )


def _table(lines: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *figures in lines:
        yield "  ".join(["", name.ljust(first), *map(str.rjust, figures, widths)])


def _name(adapter: str | None) -> str:
    return one_line(adapter or "the base model", 40)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
