"""Reads each row from a table: by its token, its position or its segment."""

from typing import Any, Final

from triton_vllm_server.engine.cpu.kernels import formats
from triton_vllm_server.engine.cpu.kernels.compiling import Kernel
from triton_vllm_server.engine.cpu.kernels.formats import (
    AFFINE_INT4,
    FORMATS,
    GROUP,
    INT4,
    INT4_UNIT_BYTES,
    INT8,
    SCALE_BYTES,
    ZERO_POINT,
)
from triton_vllm_server.engine.cpu.kernels.matrices import Matrix
from triton_vllm_server.engine.cpu.kernels.memory import Record, floats, octets, shorts
from triton_vllm_server.engine.cpu.kernels.processor import PANEL
from triton_vllm_server.engine.cpu.kernels.product import NO_SITE, factors_at, factors_of
from triton_vllm_server.engine.cpu.kernels.program import (
    ROW_WISE,
    Rows,
    index_of,
    operation_layout,
    rows_as,
)
from triton_vllm_server.engine.cpu.kernels.vectors import FLOAT16, FLOAT32, from_bits, from_float16

_LOOKUP: Final = operation_layout(
    "table format panel panel_bytes entries field offset size out out_stride site"
)
_at: Final = _LOOKUP.at
_INT8_UNIT: Final = FORMATS[INT8].unit_bytes


def lookup(table: Any, field: int, offset: int, out: Rows, site: int = NO_SITE) -> Record:
    """`table` is a `Matrix` that an output layer shares, or an array: panels of one row.

    An array of unsigned integers holds bfloat16. An adapter's factors are arrays of float32.
    """
    if isinstance(table, Matrix):
        layout = {"table": table.bytes, "format": table.format, "entries": table.outputs}
        layout |= {"panel": PANEL, "panel_bytes": table.panel_bytes}
    else:
        format = {"f": FLOAT32, "e": FLOAT16, "H": formats.BFLOAT16}[table.dtype.char]
        layout = {"table": table, "format": format, "entries": len(table)}
        layout |= {"panel": 1, "panel_bytes": table.strides[0]}
    layout |= {"field": field, "offset": offset, "size": out.width, "site": site}
    return _LOOKUP(function=_lookup, height=ROW_WISE, **layout, **rows_as("out", out))


@Kernel
def _lookup(address: int, batch: int, first: int, last: int, _: int, scratch: int) -> None:
    op = _at(address)
    size, panel = op.size, op.panel
    for row in range(first, last):
        entry = min(max(index_of(batch, row, op.field) + op.offset, 0), op.entries - 1)
        start, column = op.table + entry // panel * op.panel_bytes, entry % panel
        out = floats(op.out + row * op.out_stride)
        if op.format == FLOAT32:
            for at in range(size):
                out[at] = floats(start)[at * panel + column]
        elif op.format == FLOAT16:
            for at in range(size):
                out[at] = from_float16(shorts(start)[at * panel + column])
        elif op.format == INT8:
            for at in range(size):
                group = start + at // GROUP * _INT8_UNIT
                whole = octets(group + SCALE_BYTES)[(at % GROUP // 4 * panel + column) * 4 + at % 4]
                out[at] = (float(whole) - ZERO_POINT) * from_float16(shorts(group)[column])
        elif op.format in (INT4, AFFINE_INT4):
            for at in range(size):
                group, zero = start + at // GROUP * INT4_UNIT_BYTES, 8.0
                if op.format == AFFINE_INT4:
                    group += at // GROUP * SCALE_BYTES
                    zero *= from_float16(shorts(group + INT4_UNIT_BYTES)[column])
                pair = octets(group + SCALE_BYTES)[(at % GROUP // 8 * panel + column) * 4 + at % 4]
                out[at] = ((pair >> (at & 4) & 15) - zero) * from_float16(shorts(group)[column])
        else:
            for at in range(size):
                out[at] = from_bits(shorts(start)[(at // 2 * panel + column) * 2 + at % 2] << 16)
        factors = factors_of(batch, row, op.site)
        if factors:
            rank = factors_at(factors).rank
            for part in range(rank):
                weight = floats(factors_at(factors).down)[entry * rank + part]
                up = floats(factors_at(factors).up + 4 * part * size)
                for at in range(size):
                    out[at] += weight * up[at]
