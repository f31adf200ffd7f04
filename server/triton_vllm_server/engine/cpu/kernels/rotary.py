"""Rotary position embedding: turns pairs of each head's values by the angles of its position."""

from typing import Any, Final

from triton_vllm_server.engine.cpu.kernels.compiling import Kernel
from triton_vllm_server.engine.cpu.kernels.memory import Record, floats
from triton_vllm_server.engine.cpu.kernels.processor import LANES
from triton_vllm_server.engine.cpu.kernels.program import (
    ROW_WISE,
    Rows,
    operation_layout,
    row_at,
    rows_as,
)
from triton_vllm_server.engine.cpu.kernels.vectors import load_first, store_first

_ROTARY: Final = operation_layout(
    "x x_stride out out_stride size heads angles positions pairs halves"
)
_at: Final = _ROTARY.at


def rotary(x: Rows, size: int, angles: Any, out: Rows, *, halves: bool) -> Record:
    """A row of `angles` has cosines, then sines. Pairs come from `halves`, or are neighbours."""
    fields = {"size": size, "heads": x.width // size, "halves": halves, "angles": angles}
    fields |= {"positions": len(angles), "pairs": angles.shape[1] // 2}
    fields |= rows_as("x", x) | rows_as("out", out)
    return _ROTARY(function=_rotate, height=ROW_WISE, **fields)


@Kernel
def _rotate(address: int, batch: int, first: int, last: int, _: int, scratch: int) -> None:
    op = _at(address)
    size, pairs = op.size, op.pairs
    for row in range(first, last):
        cosines = op.angles + 8 * pairs * min(row_at(batch, row).position, op.positions - 1)
        sines = cosines + 4 * pairs
        for start in range(0, 4 * size * op.heads, 4 * size):
            x, out = op.x + row * op.x_stride + start, op.out + row * op.out_stride + start
            for at in range(0, pairs if op.halves else 0, LANES):
                count, other = pairs - at, 4 * (pairs + at)
                cos, sin = load_first(cosines + 4 * at, count), load_first(sines + 4 * at, count)
                a, b = load_first(x + 4 * at, count), load_first(x + other, count)
                store_first(out + 4 * at, a * cos - b * sin, count)
                store_first(out + other, b * cos + a * sin, count)
            for at in range(0 if op.halves else pairs):
                even, odd = floats(x)[2 * at], floats(x)[2 * at + 1]
                floats(out)[2 * at] = even * floats(cosines)[at] - odd * floats(sines)[at]
                floats(out)[2 * at + 1] = odd * floats(cosines)[at] + even * floats(sines)[at]
            for at in range(2 * pairs, size, LANES):
                store_first(out + 4 * at, load_first(x + 4 * at, size - at), size - at)
