"""Finds a long part of a template that many rows share, but that follows one which varies."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Final

from triton_vllm_client.batch.errors import RowError
from triton_vllm_client.batch.reading.records import Record
from triton_vllm_client.batch.reading.template import PromptTemplate
from triton_vllm_protocol.values import brief

_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 4096, 16 << 20
_LONG: Final = 200  # characters
_MOST_PARTS_TRIED: Final = 4
_WORTH_SAYING: Final = 0.25

_Parts = list[tuple[int, int]]
"""Of one prompt: each one's hash and length."""


def advice(template: PromptTemplate, records: Iterable[Record]) -> Iterator[str]:
    if not (rows := list(_sample(template, records))):
        return
    order = range(len(rows[0]))
    lengths = {part: sum(row[part][1] for row in rows) / len(rows) for part in order}
    longest = sorted(order, key=lengths.__getitem__)[-_MOST_PARTS_TRIED:]
    costs = {
        part: _characters_read(rows, [part, *(other for other in order if other != part)])
        for part in longest
        if lengths[part] >= _LONG
    }
    if costs:
        best = min(costs, key=costs.__getitem__)
        if (saved := 1 - costs[best] / _characters_read(rows, order)) >= _WORTH_SAYING:
            first = next(part for part in order if len({row[part] for row in rows}) > 1)
            shared, varying = (brief(template.pieces[part].strip()) for part in (best, first))
            yield (
                f"if --template had {shared} before {varying}, "
                f"the server would have about {saved:.0%} less to read"
            )


def _sample(template: PromptTemplate, records: Iterable[Record]) -> Iterator[_Parts]:
    characters = 0
    for record in islice(records, _SAMPLE_ROWS):
        with suppress(RowError):
            parts = template.parts(record.fields)
            yield [(hash(part), len(part)) for part in parts]
            if (characters := characters + sum(map(len, parts))) > _SAMPLE_CHARACTERS:
                return


def _characters_read(rows: list[_Parts], order: Sequence[int]) -> int:
    """If no beginning is read twice."""
    lengths = {}
    for row in rows:
        beginning = 0
        for part in order:
            lengths[beginning := hash((beginning, row[part]))] = row[part][1]
    return sum(lengths.values())
