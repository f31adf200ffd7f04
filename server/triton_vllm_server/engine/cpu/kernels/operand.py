"""Turns rows of floats into the format in which a product takes them."""

from typing import Final

import numpy as np

from triton_vllm_server.engine.cpu.kernels.compiling import Kernel, inline
from triton_vllm_server.engine.cpu.kernels.formats import (
    BFLOAT16,
    FLOAT32,
    GROUP,
    GROUP_BYTES,
    INPUT_LEVELS,
    INT8,
    ZERO_POINT,
)
from triton_vllm_server.engine.cpu.kernels.memory import LINE, Record, floats, ints, round_up
from triton_vllm_server.engine.cpu.kernels.processor import HAS_VNNI, LANES
from triton_vllm_server.engine.cpu.kernels.program import ROW_WISE, Rows, operation_layout, rows_as
from triton_vllm_server.engine.cpu.kernels.vectors import (
    absolute,
    larger,
    load_first,
    max_of,
    neighbours,
    rounded,
    smaller,
    spread,
    store_as,
    store_octets,
    sum_of,
)

BYTES_A_GROUP: Final = {FLOAT32: 4 * GROUP, BFLOAT16: 2 * GROUP, INT8: GROUP_BYTES}
_CONVERT: Final = operation_layout("x x_stride out out_stride size format")
_at: Final = _CONVERT.at


def operand_stride(width: int, format: int) -> int:
    """An odd number of lines, so that rows do not compete for one set of the cache."""
    return round_up(-(-width // GROUP) * BYTES_A_GROUP[format], LINE) | LINE


def convert(x: Rows, out: Rows, format: int) -> Record:
    places = rows_as("x", x) | rows_as("out", out)
    return _CONVERT(function=_convert, height=ROW_WISE, size=x.width, format=format, **places)


@inline
def convert_row(x: int, size: int, out: int, format: int) -> None:
    """To a format of floats, with zeros up to the end of the last group."""
    for at in range(0, -(-size // GROUP) * GROUP, LANES):
        store_as(format, out, at, load_first(x + 4 * at, size - at))


@inline
def quantize_group(x: int, size: int, out: int) -> None:
    peaks, total = spread(1e-30), spread(0)
    for at in range(0, GROUP, LANES):
        values = load_first(x + 4 * at, size - at)
        peaks = larger(absolute(values), peaks)
        if not HAS_VNNI:  # two neighbours' products are added in 16 bits, so their sum must fit too
            peaks = larger(absolute(values + neighbours(values)), peaks)
    peak = max_of(peaks)
    inverse = np.float32(INPUT_LEVELS) / peak
    for at in range(0, GROUP, LANES):
        whole = rounded(load_first(x + 4 * at, size - at) * inverse)
        store_octets(out + at, smaller(whole, INPUT_LEVELS))
        total += whole
    floats(out + GROUP)[0] = peak * np.float32(1 / INPUT_LEVELS)
    ints(out + GROUP)[1] = np.int32(sum_of(total)) * -ZERO_POINT


@Kernel
def _convert(address: int, batch: int, first: int, last: int, _: int, scratch: int) -> None:
    op = _at(address)
    size = op.size
    for row in range(first, last):
        x, out = op.x + row * op.x_stride, op.out + row * op.out_stride
        if op.format != INT8:
            convert_row(x, size, out, op.format)
            continue
        for group in range(-(-size // GROUP)):
            quantize_group(x + 4 * GROUP * group, size - GROUP * group, out + GROUP_BYTES * group)
