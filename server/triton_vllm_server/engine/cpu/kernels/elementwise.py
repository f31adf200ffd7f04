"""`f(x) * scale`, and then times or plus `y`: activations, gates, residuals and copies."""

import math
from typing import Any, Final

from triton_vllm_server.engine.cpu.kernels.compiling import Kernel, inline
from triton_vllm_server.engine.cpu.kernels.memory import Record
from triton_vllm_server.engine.cpu.kernels.processor import LANES
from triton_vllm_server.engine.cpu.kernels.program import (
    ROW_WISE,
    Rows,
    batch_at,
    operation_layout,
    rows_as,
)
from triton_vllm_server.engine.cpu.kernels.vectors import (
    absolute,
    exp,
    fma,
    if_less,
    larger,
    load_first,
    store_first,
    tanh,
)

SAME, SILU, GELU, GELU_TANH, RELU, SOFT_CAP = range(6)
"""`SOFT_CAP` keeps a value within `scale`."""
_ELEMENTWISE: Final = operation_layout(
    "x x_stride y y_stride out out_stride size kind gates keeps", "scale"
)
_at: Final = _ELEMENTWISE.at
_GELU_SLOPE: Final = -2 * math.sqrt(2 / math.pi)


def elementwise(
    x: Rows,
    out: Rows,
    kind: int = SAME,
    *,
    scale: float = 1,
    plus: Rows | None = None,
    times: Rows | None = None,
    keeps: bool = False,
) -> Record:
    """If it `keeps` them, each pass writes its rows after those of the one before."""
    fields = {"size": out.width, "kind": kind, "scale": scale, "gates": bool(times), "keeps": keeps}
    fields |= rows_as("y", y) if (y := plus or times) else {}
    fields |= rows_as("x", x) | rows_as("out", out)
    return _ELEMENTWISE(function=_elementwise, height=ROW_WISE, **fields)


@inline
def _gelu(x: Any) -> Any:
    """The normal distribution's tail, by Abramowitz and Stegun's formula 26.2.17."""
    t = 1 / fma(absolute(x), 0.2316419, 1)
    series = fma(t, fma(t, fma(t, 1.330274429, -1.821255978), 1.781477937), -0.356563782)
    tail = t * fma(t, series, 0.319381530) * exp(x * x * -0.5) * 0.3989422804014327
    return x * if_less(x, 0, tail, 1 - tail)


@inline
def activated(x: Any, kind: int, scale: float) -> Any:
    if kind == SILU:
        return x / (1 + exp(0 - x))
    if kind == GELU:
        return _gelu(x)
    if kind == GELU_TANH:
        return x / (1 + exp(x * fma(x * x, 0.044715 * _GELU_SLOPE, _GELU_SLOPE)))
    if kind == SOFT_CAP:
        return tanh(x / scale)
    return larger(0, x) if kind == RELU else x


@Kernel
def _elementwise(address: int, batch: int, first: int, last: int, _: int, scratch: int) -> None:
    op = _at(address)
    size, kind, scale, gates = op.size, op.kind, op.scale, op.gates
    earlier = batch_at(batch).earlier if op.keeps else 0
    for row in range(first, last):
        x, y = op.x + row * op.x_stride, op.y + row * op.y_stride
        out = op.out + (earlier + row) * op.out_stride
        for at in range(0, size, LANES):
            value = activated(load_first(x + 4 * at, size - at), kind, scale) * scale
            if y:
                other = load_first(y + 4 * at, size - at)
                value = value * other if gates else value + other
            store_first(out + 4 * at, value, size - at)
