"""The KV cache's layout, and the operation that writes a row's keys and values into it.

For each head, a block holds two matrices in the format of weights: keys, with the tokens as
outputs, and then values, with the tokens as inputs. So attention is made of ordinary products.
"""

from typing import Any, Final, NamedTuple

from triton_vllm_server.engine.cpu.kernels.compiling import Kernel, inline
from triton_vllm_server.engine.cpu.kernels.formats import GROUP, WIDENED_BFLOAT16
from triton_vllm_server.engine.cpu.kernels.memory import Layout, Record, ints, round_up, shorts
from triton_vllm_server.engine.cpu.kernels.operand import convert_row
from triton_vllm_server.engine.cpu.kernels.processor import LANES, PANEL
from triton_vllm_server.engine.cpu.kernels.program import (
    ROW_WISE,
    Rows,
    operation_layout,
    row_at,
    rows_as,
    sequence_at,
)
from triton_vllm_server.engine.cpu.kernels.vectors import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    larger,
    load_first,
    smaller,
    store_as,
    store_in_pairs,
)

PAGE: Final = GROUP
"""A block is a multiple of so many tokens, and a head is padded to one of so many values."""
CACHE: Final = Layout("start stride block group groups heads size padded kind element_bytes")
FOLLOWER: Final = Layout("blocks first end next")
"""In a sequence's list of `followers`: another, which has the same tokens from `first` to `end`."""
_REMEMBER: Final = operation_layout("cache keys keys_stride values values_stride")
cache_at, _at, _follower = CACHE.at, _REMEMBER.at, FOLLOWER.at


class Heads(NamedTuple):
    """The keys and values of one layer."""

    count: int  # type: ignore[assignment]
    size: int
    format: int

    @property
    def element_bytes(self) -> int:
        return 4 if self.format == FLOAT32 else 2

    def block_bytes(self, tokens: int) -> int:
        return 2 * self.count * tokens * round_up(self.size, PAGE) * self.element_bytes


def cache_of(heads: Heads, blocks: Any, tokens: int, group: int = 0, groups: int = 1) -> Record:
    """`blocks` has a row of bytes for each. A sequence lists its blocks of all `groups` in turn."""
    assert tokens % PAGE == 0
    assert blocks.shape[1] >= heads.block_bytes(tokens)
    return CACHE(
        start=blocks,
        stride=blocks.strides[0],
        block=tokens,
        group=group,
        groups=groups,
        heads=heads.count,
        size=heads.size,
        padded=round_up(heads.size, PAGE),
        kind=BFLOAT16 if heads.format == WIDENED_BFLOAT16 else heads.format,
        element_bytes=heads.element_bytes,
    )


def remember(keys: Rows, values: Rows, cache: Record) -> Record:
    places = rows_as("keys", keys) | rows_as("values", values)
    return _REMEMBER(function=_remember, height=ROW_WISE, cache=cache, **places)


@inline
def block_of(cache: Any, blocks: int, position: int, head: int) -> tuple[int, int]:
    """Where the keys and the values begin."""
    number = ints(blocks)[position // cache.block * cache.groups + cache.group]
    size = cache.block * cache.padded * cache.element_bytes
    keys = cache.start + number * cache.stride + 2 * head * size
    return keys, keys + size


@inline
def _write(op: Any, index: int, blocks: int, position: int, scratch: int) -> None:
    cache = cache_at(op.cache)
    kind, size, padded, width = cache.kind, cache.size, cache.padded, cache.element_bytes
    largest, token = 65504.0 if kind == FLOAT16 else 1e30, position % cache.block
    for head in range(cache.heads):
        keys, values = block_of(cache, blocks, position, head)
        keys += token // PANEL * PANEL * padded * width
        convert_row(op.keys + index * op.keys_stride + 4 * head * size, size, scratch, kind)
        if kind == FLOAT16:
            for at in range(padded):
                shorts(keys)[at * PANEL + token % PANEL] = shorts(scratch)[at]
        else:
            for at in range(padded * width // 4):
                ints(keys)[at * PANEL + token % PANEL] = ints(scratch)[at]

        given = op.values + index * op.values_stride + 4 * head * size
        for at in range(0, padded, LANES):
            # The next owner of this block multiplies what is left in it by 0.
            value = larger(smaller(load_first(given + 4 * at, size - at), largest), -largest)
            panel = values + at // PANEL * PANEL * cache.block * width
            if kind == BFLOAT16:
                store_in_pairs(panel + 4 * (token // 2 * PANEL + at % PANEL), value, token % 2)
            else:
                store_as(kind, panel, token * PANEL + at % PANEL, value)


@Kernel
def _remember(address: int, batch: int, first: int, last: int, _: int, scratch: int) -> None:
    for index in range(first, last):
        row = row_at(batch, index)
        _write(_at(address), index, row.blocks, row.position, scratch)
        link = sequence_at(row.sequence).followers
        while link:
            follower = _follower(link)
            if follower.first <= row.position < follower.end:
                _write(_at(address), index, follower.blocks, row.position, scratch)
            link = follower.next
