"""How a matrix and the rows that it multiplies lie in memory.

A matrix is cut into panels of `PANEL` outputs. A panel is read from start to end, in *lines* that
hold 4 bytes for each output: its weights for the next 1, 2, 4 or 8 inputs.
"""

from typing import Final, NamedTuple

from triton_vllm_server.engine.cpu.kernels import processor, vectors
from triton_vllm_server.engine.cpu.kernels.processor import PANEL

FLOAT32, FLOAT16, BFLOAT16 = vectors.FLOAT32, vectors.FLOAT16, vectors.BFLOAT16
"""`FLOAT16` has two half lines in place of a line. `BFLOAT16` needs the instructions for it."""
WIDENED_BFLOAT16, INT8, INT4, AFFINE_INT4 = 3, 4, 5, 6
"""The last has a zero point for each group, in eighths and as float16, after the group's lines."""

LINE_BYTES: Final = 4 * PANEL
GROUP: Final = 32
"""The inputs that share a scale. In a panel, float16 scales come before the group's lines."""
SCALE_BYTES: Final = 2 * PANEL
ZERO_POINT: Final = 128
"""Weights are unsigned, as the instructions need. Four bits are the high half of a byte."""
INPUT_LEVELS: Final = 127
GROUP_BYTES: Final = GROUP + 8
"""A group of a row: its integers, its scale, and what undoes the weights' zero point."""


INT4_UNIT_BYTES: Final = SCALE_BYTES + 4 * LINE_BYTES


class Format(NamedTuple):
    operand: int  # of the rows
    unit: int  # the inputs are padded with zeros to a multiple of this
    unit_bytes: int  # of a panel


FORMATS: Final = {
    FLOAT32: Format(FLOAT32, 1, LINE_BYTES),
    FLOAT16: Format(FLOAT32, 2, LINE_BYTES),
    WIDENED_BFLOAT16: Format(FLOAT32, 2, LINE_BYTES),
    INT8: Format(INT8, GROUP, SCALE_BYTES + 8 * LINE_BYTES),
    INT4: Format(INT8, GROUP, INT4_UNIT_BYTES),
    AFFINE_INT4: Format(INT8, GROUP, INT4_UNIT_BYTES + SCALE_BYTES),
}
if processor.HAS_BFLOAT16:
    _LINES = 16 if processor.HAS_AMX else 1
    FORMATS[BFLOAT16] = Format(BFLOAT16, 2 * _LINES, _LINES * LINE_BYTES)
