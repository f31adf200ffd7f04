"""Attention of a few rows of one sequence, for the heads that share one head of the cache."""

from typing import Final

from triton_vllm_server.engine.cpu.kernels.cache import PAGE, Heads, block_of, cache_at
from triton_vllm_server.engine.cpu.kernels.compiling import Kernel, inline
from triton_vllm_server.engine.cpu.kernels.formats import FORMATS, LINE_BYTES
from triton_vllm_server.engine.cpu.kernels.memory import LINE, Record, floats
from triton_vllm_server.engine.cpu.kernels.operand import convert_row
from triton_vllm_server.engine.cpu.kernels.processor import HAS_AMX, LANES, PANEL
from triton_vllm_server.engine.cpu.kernels.product import ZEROS
from triton_vllm_server.engine.cpu.kernels.program import (
    BY_GROUPS,
    Rows,
    operation_layout,
    row_at,
    rows_as,
    sequence_at,
)
from triton_vllm_server.engine.cpu.kernels.team import SCRATCH_BYTES
from triton_vllm_server.engine.cpu.kernels.tiles import MULTIPLIERS, multiply
from triton_vllm_server.engine.cpu.kernels.vectors import (
    FLOAT32,
    INFINITY,
    exp,
    if_less,
    lanes,
    larger,
    load,
    max_of,
    spread,
    store,
    store_as,
    store_first,
    sum_of,
    tanh,
)

_AT_ONCE: Final = 32 if HAS_AMX else 24  # queries
LONGEST_CONTEXT: Final = SCRATCH_BYTES // (8 * _AT_ONCE)
_ATTENTION: Final = operation_layout(
    "x x_stride out out_stride cache sharing behind ahead crosses multiplier operand unit zeros",
    "scale cap",
)
_at: Final = _ATTENTION.at


def attention(
    queries: Rows,
    heads: Heads,
    cache: Record,
    out: Rows,
    *,
    scale: float,
    cap: float = 0,
    window: int = 0,
    is_causal: bool = True,
    crosses: bool = False,
) -> Record:
    """A `window` counts the token itself. Attention that `crosses` is to an encoder's rows."""
    reach = window - 1 if window else LONGEST_CONTEXT
    return _ATTENTION(
        function=_attend,
        height=BY_GROUPS,
        width=heads.count,
        cache=cache,
        sharing=queries.width // (heads.count * heads.size),
        behind=reach,
        ahead=0 if is_causal else reach,
        crosses=crosses,
        multiplier=MULTIPLIERS[heads.format],
        operand=FORMATS[heads.format].operand,
        unit=FORMATS[heads.format].unit,
        zeros=ZEROS,
        scale=scale,
        cap=cap,
        **rows_as("x", queries),
        **rows_as("out", out),
    )


@inline
def _weigh(
    scores: int, span: int, start: int, end: int, scale: float, cap: float, kind: int
) -> float:
    """Softmax, in place, over the scores from `start` to `end`. Returns what to divide by."""
    tops, total = spread(-INFINITY), spread(0)
    for at in range(0, span, LANES):
        value = load(scores + 4 * at) * scale
        if cap:
            value = tanh(value / cap) * cap
        if at < start or at + LANES > end:
            value = if_less(lanes(), end - at, value, -INFINITY)
            value = if_less(lanes(), start - at, -INFINITY, value)
        store(scores + 4 * at, value)
        tops = larger(value, tops)
    top = max_of(tops)
    for at in range(0, span, LANES):
        value = exp(load(scores + 4 * at) - top)
        store_as(kind, scores, at, value)
        total += value
    return sum_of(total)  # type: ignore[no-any-return]


@Kernel
def _attend(address: int, batch: int, first: int, last: int, head: int, scratch: int) -> None:
    op, row = _at(address), row_at(batch, first)
    cache, sharing, kernel = cache_at(op.cache), op.sharing, op.multiplier
    size, padded, block, width = cache.size, cache.padded, cache.block, cache.element_bytes
    operand_bytes, stride = 4 if op.operand == FLOAT32 else 2, 4 * padded + LINE
    length = sequence_at(row.sequence).encoded_length if op.crosses else row.end
    sums, queries = floats(scratch), scratch + 4 * _AT_ONCE
    mixed = queries + _AT_ONCE * stride
    scores = mixed + _AT_ONCE * stride
    is_alone = last - first == 1  # a prompt's rows share the blocks, and need no prefetching
    for start in range(0, (last - first) * sharing, _AT_ONCE):
        count = min(_AT_ONCE, (last - first) * sharing - start)
        low = max(row.position + start // sharing - op.behind, 0) // PAGE * PAGE
        end = min(row.position + (start + count - 1) // sharing + op.ahead + 1, length)
        high = -(-end // PAGE) * PAGE
        pitch = 4 * (high - low) + LINE
        for query in range(count):
            token, own = divmod(start + query, sharing)
            x = op.x + (first + token) * op.x_stride + 4 * (head * sharing + own) * size
            convert_row(x, size, queries + query * stride, op.operand)

        units, panel_bytes = padded // op.unit, PANEL * padded * width
        keys, values = block_of(cache, row.blocks, low, head)
        keys += low % block // PANEL * panel_bytes
        for at in range(low, end, PANEL):
            following = keys + panel_bytes
            if at + PANEL >= end:
                following = values
            elif (at + PANEL) % block == 0:
                following = block_of(cache, row.blocks, at + PANEL, head)[0]
            out, soon = scores + 4 * (at - low), following if is_alone else queries
            multiply(kernel, count, queries, stride, keys, units, out, pitch, op.zeros, 0, soon)
            keys = following

        for query in range(count):
            place = row.position + (start + query) // sharing - low
            sums[query] = _weigh(
                scores + query * pitch,
                high - low,
                place - op.behind,
                min(place + op.ahead + 1, end - low),
                op.scale,
                op.cap,
                op.operand,
            )

        at, panel_bytes = low, PANEL * block * width
        while at < high:
            stop = min(at - at % block + block, high)
            x, units = scores + (at - low) * operand_bytes, (stop - at) // op.unit
            values = block_of(cache, row.blocks, at, head)[1] + at % block * PANEL * width
            for out in range(mixed, mixed + 4 * padded, LINE_BYTES):
                following = values + panel_bytes
                if out + LINE_BYTES == mixed + 4 * padded:
                    following = block_of(cache, row.blocks, min(stop, end - 1), head)[1]
                base, step = (op.zeros, 0) if at == low else (out, stride)
                soon = following if is_alone else queries
                multiply(kernel, count, x, pitch, values, units, out, stride, base, step, soon)
                values += panel_bytes
            at = stop

        for query in range(count):
            token, own = divmod(start + query, sharing)
            out = op.out + (first + token) * op.out_stride + 4 * (head * sharing + own) * size
            inverse = 1 / sums[query]
            for at in range(0, size, LANES):
                value = load(mixed + query * stride + 4 * at) * inverse
                store_first(out + 4 * at, value, size - at)
