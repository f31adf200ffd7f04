"""Rows times a matrix, plus a bias and each row's own adapter.

A row's `adapter` is a list with the address of its `FACTORS` for each *site*, or 0.
"""

from typing import Any, Final

import numpy as np

from triton_vllm_server.engine.cpu.kernels.compiling import Kernel, inline
from triton_vllm_server.engine.cpu.kernels.formats import LINE_BYTES
from triton_vllm_server.engine.cpu.kernels.matrices import MATRIX, Matrix
from triton_vllm_server.engine.cpu.kernels.memory import Layout, Record, longs
from triton_vllm_server.engine.cpu.kernels.operand import convert_row
from triton_vllm_server.engine.cpu.kernels.processor import PANEL
from triton_vllm_server.engine.cpu.kernels.program import (
    ROW_WISE,
    Rows,
    batch_at,
    operation_layout,
    row_at,
    rows_as,
)
from triton_vllm_server.engine.cpu.kernels.tiles import multiply

FACTORS: Final = Layout("down up rank")
"""An adapter's two matrices for one layer."""
NO_SITE: Final = -1
ZEROS: Final = np.zeros(PANEL, np.float32)

_PRODUCT: Final = operation_layout("x x_stride out out_stride matrix bias site low low_stride")
_REDUCTION: Final = operation_layout("x x_stride site low low_stride format zeros")
_product, _reduction, _matrix, factors_at = _PRODUCT.at, _REDUCTION.at, MATRIX.at, FACTORS.at
_BLOCK_BYTES: Final = 384 << 10  # of rows, which stay in a core's cache as the panels pass
_FEWEST_ROWS, _MOST_ROWS = 96, 192


def product(
    x: Rows, matrix: Matrix, bias: Any, out: Rows, site: int = NO_SITE, low: Rows | None = None
) -> Record:
    """`out` has room for whole panels. `low` is what `reduce_rank` has written."""
    padded = np.zeros(matrix.panels * PANEL, np.float32)
    padded[: matrix.outputs] = 0 if bias is None else bias[: matrix.outputs]
    height = min(max(_BLOCK_BYTES // x.stride, _FEWEST_ROWS), _MOST_ROWS)
    places = rows_as("x", x) | rows_as("out", out) | (rows_as("low", low) if low else {})
    weights = {"matrix": matrix, "bias": padded, "site": site}
    return _PRODUCT(function=_multiply, height=height, width=matrix.panels, **weights, **places)


def reduce_rank(x: Rows, site: int, low: Rows, format: int) -> Record:
    """An adapter's first product. `low` is the operand of its second, in `format`."""
    places = rows_as("x", x) | rows_as("low", low)
    return _REDUCTION(
        function=_reduce_rank, height=ROW_WISE, site=site, format=format, zeros=ZEROS, **places
    )


@inline
def factors_of(batch: int, row: int, site: int) -> int:
    adapter = row_at(batch, row).adapter
    return longs(adapter)[site] if adapter and site != NO_SITE else 0


@inline
def _end_of_adapter(batch: int, first: int, last: int) -> int:
    end = first + 1
    while end < last and row_at(batch, end).adapter == row_at(batch, first).adapter:
        end += 1
    return end


@inline
def _by_panel(
    address: int,
    panel: int,
    rows: int,
    x: int,
    x_stride: int,
    out: int,
    out_stride: int,
    base: int,
    base_stride: int,
) -> None:
    matrix = _matrix(address)
    start = matrix.start + panel * matrix.panel_bytes
    kernel, units, following = matrix.multiplier, matrix.units, start + matrix.panel_bytes
    multiply(kernel, rows, x, x_stride, start, units, out, out_stride, base, base_stride, following)


@inline
def multiply_panel(
    address: int, batch: int, first: int, last: int, panel: int, out: int, stride: int
) -> None:
    """Of a `product`, with `out` for the sums of row `first`."""
    op = _product(address)
    x, bias = op.x + first * op.x_stride, op.bias + panel * LINE_BYTES
    _by_panel(op.matrix, panel, last - first, x, op.x_stride, out, stride, bias, 0)
    while batch_at(batch).has_adapters and first < last:
        end = _end_of_adapter(batch, first, last)
        factors = factors_of(batch, first, op.site)
        if factors:
            up, low = factors_at(factors).up, op.low + first * op.low_stride
            _by_panel(up, panel, end - first, low, op.low_stride, out, stride, out, stride)
        first, out = end, out + (end - first) * stride


@Kernel
def _multiply(address: int, batch: int, first: int, last: int, panel: int, scratch: int) -> None:
    op = _product(address)
    out = op.out + first * op.out_stride + panel * LINE_BYTES
    multiply_panel(address, batch, first, last, panel, out, op.out_stride)


@Kernel
def _reduce_rank(address: int, batch: int, first: int, last: int, _: int, scratch: int) -> None:
    op = _reduction(address)
    while batch_at(batch).has_adapters and first < last:
        end = _end_of_adapter(batch, first, last)
        factors = factors_of(batch, first, op.site)
        if factors:
            down, rank = factors_at(factors).down, factors_at(factors).rank
            x, stride = op.x + first * op.x_stride, _matrix(down).panels * LINE_BYTES
            for panel in range(_matrix(down).panels):
                out = scratch + panel * LINE_BYTES
                _by_panel(down, panel, end - first, x, op.x_stride, out, stride, op.zeros, 0)
            for row in range(first, end):
                low = op.low + row * op.low_stride
                convert_row(scratch + (row - first) * stride, rank, low, op.format)
        first = end
