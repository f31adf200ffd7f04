"""Packs a matrix of weights into panels, as `formats.py` lays them out."""

from collections.abc import Callable
from typing import Any, Final

import numpy as np

from triton_vllm_server.engine.cpu.kernels import formats
from triton_vllm_server.engine.cpu.kernels.compiling import Kernel
from triton_vllm_server.engine.cpu.kernels.formats import (
    AFFINE_INT4,
    FORMATS,
    GROUP,
    INT4,
    INT8,
    LINE_BYTES,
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
from triton_vllm_server.engine.cpu.kernels.quantizing import quantize
from triton_vllm_server.engine.cpu.kernels.team import Team
from triton_vllm_server.engine.cpu.kernels.tiles import MULTIPLIERS
from triton_vllm_server.engine.cpu.kernels.vectors import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    load_first,
    store,
    store_as,
)

MATRIX: Final = Layout("multiplier start panels units panel_bytes")
_PACK: Final = operation_layout("x inputs out format is_gridded units unit_bytes")
_pack_at: Final = _PACK.at
_ROWS_AT_ONCE: Final = 32 * PANEL


class Matrix:
    """`outputs` by `inputs`, as in PyTorch."""

    def __init__(
        self,
        team: Team,
        rows_of: Callable[[slice], Any],
        shape: tuple[int, int],
        format: int,
        allocate: Callable[[int], Any] = lambda size: reserve(size, np.uint8),
        *,
        is_gridded: bool = False,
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
        operation = _PACK(function=_pack, height=PANEL, width=1, is_gridded=is_gridded, **sizes)
        program = Program(team, [operation], _ROWS_AT_ONCE)
        for first in range(0, self.outputs, _ROWS_AT_ONCE):
            rows = rows_of(slice(first, first + _ROWS_AT_ONCE))
            operation.fields["x"] = rows.ctypes.data
            operation.fields["out"] = self.bytes[first // PANEL * self.panel_bytes :].ctypes.data
            program.run(bare_rows(len(rows)))


@Kernel
def _pack(address: int, batch: int, first: int, last: int, _: int, scratch: int) -> None:
    op = _pack_at(address)
    format = op.format
    for row in range(first, last):
        x, column = op.x + 4 * row * op.inputs, row % PANEL
        out = op.out + row // PANEL * op.units * op.unit_bytes
        if format in (INT8, INT4, AFFINE_INT4):
            for unit in range(op.units):
                for at in range(0, GROUP, LANES):
                    place = unit * GROUP + at
                    store(scratch + 4 * at, load_first(x + 4 * place, op.inputs - place))
                quantize(scratch, format, op.is_gridded, out + unit * op.unit_bytes, column)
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
