"""Turns a group of floats into whole numbers and a scale.

A checkpoint that was quantized already is *gridded*. Its floats are exact multiples of its scales,
so those are found again, and no loader has to carry them.
"""

import math
from typing import Any, Final

import numpy as np

from triton_vllm_server.engine.cpu.kernels.compiling import inline
from triton_vllm_server.engine.cpu.kernels.formats import (
    AFFINE_INT4,
    GROUP,
    INT4_UNIT_BYTES,
    INT8,
    SCALE_BYTES,
)
from triton_vllm_server.engine.cpu.kernels.memory import ints, shorts
from triton_vllm_server.engine.cpu.kernels.processor import LANES, PANEL
from triton_vllm_server.engine.cpu.kernels.vectors import (
    absolute,
    fma,
    from_float16,
    larger,
    load,
    max_of,
    rounded,
    smaller,
    spread,
    store_octets,
    sum_of,
    to_float16,
)

_LARGEST_FLOAT16: Final = 65504.0
_TRIED_SCALES: Final = 13
_NEAR: Final = 2**-9  # of a group's largest weight: what rounding its scale to float16 can cost


@inline
def _as_float16(value: float) -> float:
    return float(from_float16(to_float16(min(max(value, -_LARGEST_FLOAT16), _LARGEST_FLOAT16))))


@inline
def _levels(values: Any, inverse: float, levels: int) -> Any:
    return smaller(larger(rounded(values * inverse), -levels), levels - 1)


@inline
def _best_scale(group: int, peak: float, levels: int) -> float:
    """Of a few that clip the largest weight more or less, the one with the least squared error."""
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
def _largest_error(group: int, scale: float, shift: float, levels: int) -> float:
    """If each weight is `scale * (level - shift)`."""
    errors, inverse = spread(0), 1 / scale if scale else 0.0
    for at in range(group, group + 4 * GROUP, 4 * LANES):
        whole = _levels(load(at) * inverse + shift, 1.0, levels)
        errors = larger(absolute((whole - shift) * scale - load(at)), errors)
    return float(max_of(errors))


@inline
def _own_scale(group: int, peak: float, levels: int) -> float:
    """0 if there is none. Eight bits put the peak at 127, and fewer anywhere up to 16."""
    best, least = 0.0, abs(peak) * _NEAR
    for trial in range(17 if levels == 128 else levels, 0, -1):
        scale = _as_float16(-peak / (127 if trial == 17 else trial))
        error = _largest_error(group, scale, 0.0, levels)
        if error < least:
            best, least = scale, error
        if not error:
            break
    return best


@inline
def _own_scale_and_zero(group: int, low: float, high: float) -> tuple[float, float]:
    best, best_zero, least = _as_float16(low), -1.0, math.inf  # for weights that are all alike
    for steps in range(15 if high - low > abs(low) * _NEAR else 0, 0, -1):
        scale = _as_float16((high - low) / steps)
        zero = 8 * _as_float16(-low / scale / 8) if scale else 0.0
        error = _largest_error(group, scale, zero - 8, 8)
        if error < least:
            best, best_zero, least = scale, zero, error
        if not error:
            break
    return best, best_zero


@inline
def quantize(group: int, format: int, is_gridded: int, out: int, column: int) -> None:
    """`group` has its floats, and room after them."""
    highest, lowest = load(group), load(group)
    for at in range(group, group + 4 * GROUP, 4 * LANES):
        highest, lowest = larger(load(at), highest), smaller(load(at), lowest)
    high, low = float(max_of(highest)), -float(max_of(0 - lowest))
    peak, levels, shift = high if high > -low else low, 128 if format == INT8 else 8, 0.0
    if format == AFFINE_INT4:
        scale, zero = _own_scale_and_zero(group, low, high)
        shorts(out + INT4_UNIT_BYTES)[column], shift = to_float16(zero / 8), zero - 8
    else:
        scale = _own_scale(group, peak, levels) if is_gridded else 0.0
        scale = scale or _as_float16(_best_scale(group, peak, levels))
    shorts(out)[column] = to_float16(scale)
    whole, inverse = group + 4 * GROUP, 1 / scale if scale else 0.0
    for at in range(0, GROUP, LANES):
        store_octets(
            whole + at, _levels(load(group + 4 * at) * inverse + shift, 1.0, levels) + levels
        )
    words, lines = ints(whole), ints(out + SCALE_BYTES)
    for line in range(GROUP // 4 if format == INT8 else GROUP // 8):
        word = words[line] if format == INT8 else words[2 * line] | words[2 * line + 1] << 4
        lines[line * PANEL + column] = word
