"""Picks each row's next token from its logits, and adds it to its sequence.

Chance depends only on the sequence's seed and the token's position. Nothing is sorted: a token is
drawn from all that are left, and drawn again from the likelier ones if `top_p` excludes it.
"""

from typing import Any, Final

import numpy as np

from triton_vllm_server.engine.cpu.kernels.compiling import Kernel, inline
from triton_vllm_server.engine.cpu.kernels.memory import Record, floats, ints
from triton_vllm_server.engine.cpu.kernels.processor import LANES
from triton_vllm_server.engine.cpu.kernels.program import (
    Rows,
    operation_layout,
    row_at,
    rows_as,
    sequence_at,
)
from triton_vllm_server.engine.cpu.kernels.vectors import (
    INFINITY,
    exp,
    from_bits,
    if_less,
    lanes,
    larger,
    load,
    load_first,
    max_of,
    spread,
    store,
    sum_of,
)

_SAMPLE: Final = operation_layout("x x_stride size out")
_at: Final = _SAMPLE.at
_RUN: Final = 256  # weights that are summed in float32, before float64 takes over
_ONE_AS_BITS: Final = 0x3F800000
_GOLDEN, _FIRST_MIX, _SECOND_MIX = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def sample(logits: Rows, out: Any) -> Record:
    """It changes the logits. `out` is an array of int32."""
    fields = {"size": logits.width, "out": out} | rows_as("x", logits)
    return _SAMPLE(function=_sample, height=1, width=1, **fields)


@inline
def _mix(state: Any, more: int) -> Any:
    """The finalizer of SplitMix64."""
    state = state + (np.uint64(more) + np.uint64(1)) * _GOLDEN
    state = (state ^ state >> np.uint64(30)) * _FIRST_MIX
    state = (state ^ state >> np.uint64(27)) * _SECOND_MIX
    return state ^ state >> np.uint64(31)


@inline
def _penalize(logits: Any, size: int, sequence: Any, length: int, counts: Any) -> None:
    tokens = ints(sequence.tokens)
    for at in range(length):
        counts[min(tokens[at], size)] = 0
    for at in range(sequence.prompt_length, length):
        counts[tokens[at]] += 1
    for at in range(length):
        token = min(tokens[at], size)  # a picture's may lie beyond the vocabulary
        count = counts[token]
        if token < size and count >= 0:
            logit, factor = logits[token], sequence.repetition_penalty
            logit = logit / factor if logit > 0 else logit * factor
            logit -= sequence.frequency_penalty * count + sequence.presence_penalty * min(count, 1)
            logits[token], counts[token] = logit, -1


@inline
def _likeliest(x: int, size: int) -> tuple[int, Any]:
    """The first token with the highest logit, and that logit."""
    top, where = np.float32(-INFINITY), 0
    for start in range(0, size, _RUN):
        tops = spread(-INFINITY)
        for at in range(start, min(start + _RUN, size), LANES):
            value = if_less(lanes(), size - at, load_first(x + 4 * at, size - at), -INFINITY)
            tops = larger(value, tops)
        if max_of(tops) > top:
            top, where = max_of(tops), start
    for token in range(where, min(where + _RUN, size)):
        if floats(x)[token] == top:
            return token, top
    return 0, top


@inline
def _mass_above(weights: int, size: int, floor: float, masses: Any) -> float:
    """`masses` gets that of each run."""
    total = 0.0
    for start in range(0, size, _RUN):
        mass = spread(0)
        for at in range(weights + 4 * start, weights + 4 * (start + _RUN), 4 * LANES):
            mass += if_less(floor, load(at), load(at), 0)
        masses[start // _RUN] = sum_of(mass)
        total += masses[start // _RUN]
    return total


@inline
def _floor_of_top(weights: int, size: int, wanted: int) -> Any:
    """A weight that just so many exceed, or more if they tie. Floats sort as their bits do."""
    low, high = 0, _ONE_AS_BITS
    while high - low > 1:
        middle, counts = (low + high) // 2, spread(0)
        for at in range(weights, weights + 4 * size, 4 * LANES):
            counts += if_less(from_bits(middle), load(at), 1, 0)
        if sum_of(counts) == wanted:
            return from_bits(middle)
        low, high = (middle, high) if sum_of(counts) > wanted else (low, middle)
    return from_bits(low)


@inline
def _draw(weights: int, size: int, floor: float, masses: Any, mass: float) -> int:
    """The token at which the weights above `floor` have added up to `mass`."""
    run = 0
    for each in range(-(-size // _RUN)):
        if masses[each] > 0:
            run = each
            if mass < masses[each]:
                break
            mass -= masses[each]
    chosen = 0
    for token in range(run * _RUN, (run + 1) * _RUN):
        if floats(weights)[token] > floor:
            chosen, mass = token, mass - floats(weights)[token]
            if mass < 0:
                break
    return chosen


@Kernel
def _sample(address: int, batch: int, first: int, last: int, _: int, weights: int) -> None:
    op = _at(address)
    size = op.size
    padded = -(-size // _RUN) * _RUN
    masses = floats(weights + 4 * padded)
    for index in range(first, last):
        row, x = row_at(batch, index), op.x + index * op.x_stride
        sequence = sequence_at(row.sequence)
        has_penalty = sequence.frequency_penalty or sequence.presence_penalty
        if has_penalty or sequence.repetition_penalty != 1:
            _penalize(floats(x), size, sequence, row.position + 1, ints(weights))
        token, top = _likeliest(x, size)
        if sequence.temperature and abs(top) < INFINITY:
            inverse = 1 / sequence.temperature
            for at in range(0, padded, LANES):
                weight = exp((load_first(x + 4 * at, size - at) - top) * inverse)
                store(weights + 4 * at, if_less(lanes(), size - at, weight, 0))
            floor = sequence.min_p * np.float32(1 - 1e-7)
            if 0 < sequence.top_k < size:
                floor = max(floor, _floor_of_top(weights, size, sequence.top_k))
            mass = _mass_above(weights, size, floor, masses)
            nucleus = mass * sequence.top_p
            chance = _mix(_mix(np.uint64(0), sequence.seed), row.position)
            while True:
                chance = _mix(chance, 0)
                token = _draw(
                    weights, size, floor, masses, (chance >> np.uint64(11)) * 2.0**-53 * mass
                )
                floor = floats(weights)[token]
                if sequence.top_p >= 1:
                    break
                mass = _mass_above(weights, size, floor, masses)
                if mass < nucleus or mass == 0:
                    break
        ints(sequence.tokens)[row.position + 1] = ints(op.out)[index] = token
