"""Copies a finished request's blocks to the store, and puts them back when they are wanted.

They return as free, cached blocks, so the scheduler finds an ordinary hit.
"""

import array
import hashlib
import queue
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple

from triton_vllm_server.engine.lasting.store import BlockStore
from triton_vllm_server.engine.scheduling.fair_queue import is_background, lane_of

_FEWEST_TOKENS: Final = 256  # fewer are read again in a moment
_MOST_WAITING: Final = 256  # requests whose blocks are yet to be written


class Blocks(NamedTuple):
    """Those of a runner in this process."""

    rows: Any  # of bytes, one for each
    layout: str  # all that their bytes depend on, but for what is in a request's `cache_salt`


shared: list[Blocks] = []
"""From our own step to the scheduler, which is made after it."""


class Keeper:
    def __init__(self, scheduler: Any, blocks: Blocks, folder: str, size: int) -> None:
        self._manager = scheduler.kv_cache_manager
        self._pool, self._size = self._manager.block_pool, scheduler.block_size
        self._groups = range(len(scheduler.kv_cache_config.kv_cache_groups))
        self._blocks, self._store = blocks, BlockStore(Path(folder), size)
        self._waiting = queue.Queue[list[tuple[bytes, Any, Any]]]()
        self._restored: Any = None
        threading.Thread(target=self._write, name="block writer", daemon=True).start()

    def keep(self, request: Any, *, has_lanes: bool) -> None:
        """A job's rows seldom come back, and would only push conversations out."""
        tokens = min(request.num_computed_tokens, request.num_tokens)
        is_job = has_lanes and is_background(lane_of(request))
        if tokens < _FEWEST_TOKENS or is_job or self._waiting.qsize() >= _MOST_WAITING:
            return
        found = []
        for index, keys in enumerate(self._keys(request, tokens)):
            for group, key in enumerate(keys):
                if block := self._cached(request, index, group):
                    found.append((key, block, block.block_hash))
        self._waiting.put(found)

    def restore(self, request: Any) -> None:
        """The first in line is asked about in every step, until there is room for it."""
        tokens, pool = request.num_tokens - 1, self._pool
        params = request.sampling_params or request.pooling_params
        if tokens < _FEWEST_TOKENS or params.skip_reading_prefix_cache:
            return
        if request is self._restored or pool.get_num_free_blocks() * self._size < tokens:
            return
        self._restored, held = request, list[Any]()
        for index, keys in enumerate(self._keys(request, tokens)):
            found = [self._hold(request, index, *each) for each in enumerate(keys)]
            if not any(found):
                break
            held += filter(None, found)
        pool.free_blocks(held[::-1])

    def _hold(self, request: Any, index: int, group: int, key: bytes) -> Any:
        pool = self._pool
        if block := self._cached(request, index, group):
            pool.touch([block])
        elif pool.get_num_free_blocks() and self._store.has(key):
            [block] = pool.get_new_blocks(1)
            if not self._store.read(key, self._blocks.rows[block.block_id]):
                return pool.free_blocks([block])
            places = [pool.null_block] * index + [block]
            pool.cache_full_blocks(request, places, index, index + 1, self._size, group)
        return block

    def _cached(self, request: Any, index: int, group: int) -> Any:
        found = self._pool.get_cached_block(request.block_hashes[index], [group])
        return found and found[0]

    def _keys(self, request: Any, tokens: int) -> Iterator[list[bytes]]:
        """vLLM's own hashes differ from start to start, by an adapter's folder and by release."""
        digest = hashlib.sha256(repr((self._blocks.layout, request.cache_salt)).encode())
        media = {each.mm_position.offset: each.identifier for each in request.mm_features or ()}
        for start in range(0, tokens - self._size + 1, self._size):
            end = start + self._size
            digest.update(array.array("i", request.all_token_ids[start:end]))
            digest.update(repr([each for each in media.items() if start <= each[0] < end]).encode())
            yield [digest.digest() + group.to_bytes(1) for group in self._groups]

    def _write(self) -> None:
        """From the end, so that a beginning outlasts what follows it."""
        while True:
            for key, block, cached_as in reversed(self._waiting.get()):
                if not self._store.refresh(key):
                    data = self._blocks.rows[block.block_id].tobytes()
                    # A block loses its hash before its next owner writes to it.
                    if block.block_hash is cached_as:
                        self._store.write(key, data)
