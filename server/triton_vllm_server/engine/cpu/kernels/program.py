"""A list of operations, and the one call that runs it on the tokens of a step."""

import itertools
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from triton_vllm_server.engine.cpu.kernels.compiling import Kernel, inline
from triton_vllm_server.engine.cpu.kernels.memory import (
    Layout,
    Record,
    address_of,
    ints,
    longs,
    reserve,
)
from triton_vllm_server.engine.cpu.kernels.team import Team, call_operation, share

SEQUENCE: Final = Layout(
    "tokens blocks followers given adapter second_segment encoded_length prompt_length top_k seed",
    "temperature top_p min_p repetition_penalty frequency_penalty presence_penalty",
)
"""A request. `tokens` and `blocks` are lists of 32-bit integers."""
TOKEN, POSITION, SEGMENT, ZERO = range(4)
"""The fields of a row by which a table can be looked up."""
ROW: Final = Layout("token position segment zero sequence adapter blocks end")
BATCH: Final = Layout(
    "rows count earlier has_adapters groups most_rows is_encoder spare_blocks operations length"
)
"""The rows of one pass. `earlier` passes of the step had so many."""
ROW_WISE, BY_GROUPS = -1, 0
"""Heights. The first joins its neighbours, and the second takes a few rows of one sequence."""
PASS_ROWS: Final = 384
"""A larger step is taken in several passes, so that its rows stay in the processor's cache."""
ENCODER_BLOCK: Final = 32
_HEADER: Final = "function height width"
_GROUP_ROWS, _CHAIN_ROWS = 16, 12
_CHAIN: Final = Layout(f"{_HEADER} operations length")
_ROW_BYTES: Final = ROW.dtype.itemsize
_row, _chain, _any = ROW.at, _CHAIN.at, Layout(_HEADER).at
batch_at, sequence_at = BATCH.at, SEQUENCE.at


class Rows(NamedTuple):
    """Some columns of a buffer. `stride` is in bytes."""

    address: int
    stride: int
    width: int

    def columns(self, start: int, width: int) -> "Rows":
        return Rows(self.address + 4 * start, self.stride, width)


def operation_layout(integers: str, floats: str = "") -> Layout:
    """Its `function` is called for each of `width` columns of up to `height` rows."""
    return Layout(f"{_HEADER} {integers}", floats)


def rows_as(name: str, rows: Rows) -> dict[str, int]:
    return {name: rows.address, f"{name}_stride": rows.stride}


class Program:
    def __init__(
        self, team: Team, operations: Sequence[Record], most_rows: int = PASS_ROWS, longest: int = 0
    ) -> None:
        """With `longest` it is an encoder's, whose sequences cannot be cut and may be so long."""
        self._team, self._operations = team, list[Record]()
        for is_chain, run in itertools.groupby(operations, _is_row_wise):
            neighbours = list(run)
            self._operations += [_chained(neighbours)] if is_chain else neighbours
        capacity = max(most_rows, longest)
        self._batch = BATCH(
            rows=reserve(capacity, ROW.dtype),
            groups=reserve(capacity + 1, np.int64),
            most_rows=most_rows,
            is_encoder=bool(longest),
            spare_blocks=np.arange(encoder_blocks(longest), dtype=np.int32),
            operations=np.array([each.address for each in self._operations], np.int64),
            length=len(self._operations),
        )
        self._run = _run.compiled.ctypes

    def run(self, spans: Any) -> None:
        """Each span has a `SEQUENCE`'s address, a position, and a count of tokens from there."""
        team = self._team
        self._run(team.address, team.scratch, self._batch.address, address_of(spans), len(spans))


def encoder_blocks(longest: int) -> int:
    return max(PASS_ROWS, longest // ENCODER_BLOCK + 1)


def _is_row_wise(operation: Record) -> bool:
    return bool(operation.fields["height"] == ROW_WISE)


def _chained(operations: list[Record]) -> Record:
    """Threads need not wait for each other between operations that stay within a row."""
    addresses = np.array([each.address for each in operations], np.int64)
    fields = {"operations": addresses, "length": len(addresses)}
    return _CHAIN(function=_run_chain, height=_CHAIN_ROWS, width=1, **fields).keep(operations)


@inline
def row_at(batch: int, row: int) -> Any:
    return _row(batch_at(batch).rows + row * _ROW_BYTES)


@inline
def index_of(batch: int, row: int, field: int) -> int:
    return longs(batch_at(batch).rows + row * _ROW_BYTES)[field]  # type: ignore[no-any-return]


@Kernel
def _run_chain(address: int, batch: int, first: int, last: int, column: int, scratch: int) -> None:
    chain = _chain(address)
    for place in range(chain.length):
        operation = longs(chain.operations)[place]
        call_operation(_any(operation).function, operation, batch, first, last, 0, scratch)


@Kernel
def _run(team: int, scratch: int, address: int, spans_address: int, count: int) -> None:
    batch, spans, total = batch_at(address), longs(spans_address), 0
    for span in range(count):
        total += spans[3 * span + 2]
    span, taken, batch.earlier = 0, 0, 0
    while span < count:
        left = total - batch.earlier
        room = -(-left // -(-left // batch.most_rows))  # so that the passes are alike
        room = batch.most_rows if batch.is_encoder else room
        rows = groups = blocks = batch.has_adapters = 0
        while span < count and rows < room:
            start, length = spans[3 * span + 1], spans[3 * span + 2]
            if batch.is_encoder and rows and rows + length > room:
                break
            sequence = sequence_at(spans[3 * span])
            table = batch.spare_blocks + 4 * blocks if batch.is_encoder else sequence.blocks
            some = length if batch.is_encoder else min(length - taken, room - rows)
            for place in range(some):
                if place % _GROUP_ROWS == 0:
                    longs(batch.groups)[groups] = rows
                    groups += 1
                row, position = row_at(address, rows), start + taken + place
                row.token = ints(sequence.tokens)[position] if sequence.tokens else 0
                row.position, row.segment = position, position >= sequence.second_segment
                row.sequence, row.adapter = spans[3 * span], sequence.adapter
                row.blocks, row.end = table, start + length
                rows += 1
            batch.has_adapters |= sequence.adapter
            blocks, taken = blocks - -some // ENCODER_BLOCK, taken + some
            if taken == length:
                span, taken = span + 1, 0
        batch.count = longs(batch.groups)[groups] = rows
        for place in range(batch.length):
            operation = longs(batch.operations)[place]
            header = _any(operation)
            is_grouped = header.height == BY_GROUPS
            height, starts = (groups, batch.groups) if is_grouped else (header.height, 0)
            function = header.function
            share(team, scratch, function, operation, address, rows, height, header.width, starts)
        batch.earlier += rows


_NO_SEQUENCE: Final = SEQUENCE()


def bare_rows(count: int) -> Any:
    """The spans for operations that need no tokens."""
    return np.array([[_NO_SEQUENCE.address, 0, count]], np.int64)
