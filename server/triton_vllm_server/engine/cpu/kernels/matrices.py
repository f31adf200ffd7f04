"""Packs a matrix of weights into panels, as `formats.py` lays them out."""

from collections.abc import Callable
from typing import Any, Final

import numpy as np

from triton_vllm_server.engine.cpu.kernels import formats
from triton_vllm_server.engine.cpu.kernels.compiling import Kernel, inline
from triton_vllm_server.engine.cpu.kernels.formats import (
    FORMATS,
    GROUP,
    INT4,
    INT8,
    LINE_BYTES,
    SCALE_BYTES,
    ZERO_POINT,
)
from triton_vllm_server.engine.cpu.kernels.memory import (
    Layout,
    ints,
    reserve,
    round_up,
    shorts,
)
from triton_vllm_server.engine.cpu.kernels.processor import LANES, PANEL
from triton_vllm_server.engine.cpu.kernels.program import Program, bare_rows, operation_layout
from triton_vllm_server.engine.cpu.kernels.team import Team
from triton_vllm_server.engine.cpu.kernels.tiles import MULTIPLIERS
from triton_vllm_server.engine.cpu.kernels.vectors import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    absolute,
    fma,
    from_float16,
    larger,
    load,
    load_first,
    max_of,
    rounded,
    smaller,
    spread,
    store,
    store_as,
    store_octets,
    sum_of,
    to_float16,
)

MATRIX: Final = Layout("multiplier start panels units panel_bytes")
_PACK: Final = operation_layout("x inputs out format units unit_bytes")
_pack_at: Final = _PACK.at
_ROWS_AT_ONCE: Final = 32 * PANEL
_LARGEST_FLOAT16: Final = 65504.0
_TRIED_SCALES: Final = 13


class Matrix:
    """`outputs` by `inputs`, as in PyTorch."""

    def __init__(
        self,
        team: Team,
        rows_of: Callable[[slice], Any],
        shape: tuple[int, int],
        format: int,
        allocate: Callable[[int], Any] = lambda size: reserve(size, np.uint8),
    ) -> None:
        """`rows_of` gives a few rows at a time, as a contiguous array of float32."""
        self.format, (self.outputs, self.inputs) = format, shape
        self.operand, unit, unit_bytes = FORMATS[format]
        self.panels, units = -(-self.outputs // PANEL), round_up(self.inputs, unit) // unit
        self.panel_bytes = units * unit_bytes
        self.bytes = allocate(self.panels * self.panel_bytes)
        sizes = {"panels": self.panels, "units": units, "panel_bytes": self.panel_bytes}
        self._record = MATRIX(multiplier=MULTIPLIERS[format], start=self.bytes, **sizes)
        self.address = self._record.address
        sizes = {"inputs": self.inputs, "format": format, "units": units, "unit_bytes": unit_bytes}
        operation = _PACK(function=_pack, height=PANEL, width=1, **sizes)
        program = Program(team, [operation], _ROWS_AT_ONCE)
        for first in range(0, self.outputs, _ROWS_AT_ONCE):
            rows = rows_of(slice(first, first + _ROWS_AT_ONCE))
            operation.fields["x"] = rows.ctypes.data
            operation.fields["out"] = self.bytes[first // PANEL * self.panel_bytes :].ctypes.data
            program.run(bare_rows(len(rows)))


@inline
def _levels(values: Any, inverse: float, levels: int) -> Any:
    return smaller(larger(rounded(values * inverse), -levels), levels - 1)


@inline
def _best_scale(group: int, levels: int) -> float:
    """Of a few that clip the largest weight more or less, the one with the least squared error."""
    highest, lowest = spread(0), spread(0)
    for at in range(group, group + 4 * GROUP, 4 * LANES):
        highest, lowest = larger(load(at), highest), larger(0 - load(at), lowest)
    peak = max_of(highest) if max_of(highest) > max_of(lowest) else -max_of(lowest)
    best, best_fit = -peak / levels, np.float32(0)
    for trial in range(_TRIED_SCALES if peak else 0):
        inverse = -(levels + (trial - _TRIED_SCALES // 2) * 0.15) / peak
        cross, square = spread(0), spread(0)
        for at in range(group, group + 4 * GROUP, 4 * LANES):
            whole = _levels(load(at), inverse, levels)
            weighted = whole * absolute(load(at))
            cross, square = fma(weighted, load(at), cross), fma(weighted, whole, square)
        scale = sum_of(cross) / sum_of(square)
        if scale * sum_of(cross) > best_fit:
            best, best_fit = scale, scale * sum_of(cross)
    return float(best)


@inline
def _quantize(group: int, format: int, out: int, column: int) -> None:
    """`group` has its floats, and room after them."""
    levels = 128 if format == INT8 else 8
    step = ZERO_POINT // levels
    wanted = min(max(_best_scale(group, levels) / step, -_LARGEST_FLOAT16), _LARGEST_FLOAT16)
    shorts(out)[column] = to_float16(wanted)
    scale = from_float16(shorts(out)[column]) * step
    whole = group + 4 * GROUP
    for at in range(0, GROUP, LANES):
        values = _levels(load(group + 4 * at), 1 / scale if scale else 0.0, levels)
        store_octets(whole + at, values + levels)
    words, lines = ints(whole), ints(out + SCALE_BYTES)
    for line in range(GROUP // 4 if format == INT8 else GROUP // 8):
        word = words[line] if format == INT8 else words[2 * line] | words[2 * line + 1] << 4
        lines[line * PANEL + column] = word


@Kernel
def _pack(address: int, batch: int, first: int, last: int, _: int, scratch: int) -> None:
    op = _pack_at(address)
    format = op.format
    for row in range(first, last):
        x, column = op.x + 4 * row * op.inputs, row % PANEL
        out = op.out + row // PANEL * op.units * op.unit_bytes
        if format in (INT8, INT4):
            for unit in range(op.units):
                for at in range(0, GROUP, LANES):
                    place = unit * GROUP + at
                    store(scratch + 4 * at, load_first(x + 4 * place, op.inputs - place))
                _quantize(scratch, format, out + unit * op.unit_bytes, column)
            continue
        kind = BFLOAT16 if format == formats.WIDENED_BFLOAT16 else format
        lines = op.units * op.unit_bytes // LINE_BYTES
        for at in range(0, lines if kind == FLOAT32 else 2 * lines, LANES):
            store_as(kind, scratch, at, load_first(x + 4 * at, op.inputs - at))
        if kind == FLOAT16:
            for at in range(2 * lines):
                shorts(out)[at * PANEL + column] = shorts(scratch)[at]
        else:
            for line in range(lines):
                ints(out)[line * PANEL + column] = ints(scratch)[line]
