"""Takes rows that were computed elsewhere, such as a picture's.

A sequence's `given` is a list with the address of each position's row of floats, or 0.
"""

from typing import Final

from triton_vllm_server.engine.cpu.kernels.compiling import Kernel
from triton_vllm_server.engine.cpu.kernels.memory import Record, longs
from triton_vllm_server.engine.cpu.kernels.processor import LANES
from triton_vllm_server.engine.cpu.kernels.program import (
    ROW_WISE,
    Rows,
    operation_layout,
    row_at,
    rows_as,
    sequence_at,
)
from triton_vllm_server.engine.cpu.kernels.vectors import load_first, store_first

_GIVEN: Final = operation_layout("x x_stride out out_stride size")
_at: Final = _GIVEN.at


def given(out: Rows, otherwise: Rows | None = None) -> Record:
    places = rows_as("out", out) | (rows_as("x", otherwise) if otherwise else {})
    return _GIVEN(function=_take, height=ROW_WISE, size=out.width, **places)


@Kernel
def _take(address: int, batch: int, first: int, last: int, _: int, scratch: int) -> None:
    op = _at(address)
    size = op.size
    for index in range(first, last):
        row, out = row_at(batch, index), op.out + index * op.out_stride
        rows = sequence_at(row.sequence).given
        x = (longs(rows)[row.position] if rows else 0) or op.x + index * op.x_stride
        for at in range(0, size, LANES):
            store_first(out + 4 * at, load_first(x + 4 * at, size - at), size - at)
