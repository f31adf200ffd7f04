"""RMS and layer normalization, of a whole row or of each of its heads."""

from typing import Any, Final

import numpy as np

from triton_vllm_server.engine.cpu.kernels.compiling import Kernel
from triton_vllm_server.engine.cpu.kernels.memory import Record
from triton_vllm_server.engine.cpu.kernels.processor import LANES
from triton_vllm_server.engine.cpu.kernels.program import ROW_WISE, Rows, operation_layout, rows_as
from triton_vllm_server.engine.cpu.kernels.vectors import (
    fma,
    if_less,
    lanes,
    load_first,
    spread,
    store_first,
    sum_of,
)

_NORM: Final = operation_layout(
    "x x_stride out out_stride size parts weight bias centres", "epsilon"
)
_at: Final = _NORM.at


def norm(x: Rows, weight: Any, bias: Any, epsilon: float, out: Rows, *, centres: bool) -> Record:
    """Each part of a row is as long as `weight`."""
    fields = {"weight": weight, "bias": 0 if bias is None else bias, "epsilon": epsilon}
    fields |= {"size": len(weight), "parts": x.width // len(weight), "centres": centres}
    return _NORM(
        function=_norm, height=ROW_WISE, **fields, **rows_as("x", x), **rows_as("out", out)
    )


@Kernel
def _norm(address: int, batch: int, first: int, last: int, _: int, scratch: int) -> None:
    op = _at(address)
    size, weight, bias = op.size, op.weight, op.bias
    for row in range(first, last):
        for start in range(0, 4 * size * op.parts, 4 * size):
            x, out = op.x + row * op.x_stride + start, op.out + row * op.out_stride + start
            total, squares = spread(0), spread(0)
            for at in range(0, size if op.centres else 0, LANES):
                total += load_first(x + 4 * at, size - at)
            mean = sum_of(total) / size
            for at in range(0, size, LANES):
                value = if_less(lanes(), size - at, load_first(x + 4 * at, size - at) - mean, 0)
                squares = fma(value, value, squares)
            scale = 1 / np.sqrt(sum_of(squares) / size + op.epsilon)
            for at in range(0, size, LANES):
                value = (load_first(x + 4 * at, size - at) - mean) * scale
                value *= load_first(weight + 4 * at, size - at)
                if bias:
                    value += load_first(bias + 4 * at, size - at)
                store_first(out + 4 * at, value, size - at)
