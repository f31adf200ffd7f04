"""Skips vLLM's search for cache blocks when a request's next token falls inside its last block.

Releases to 0.35 need it: the search is made for each token, and is a third of the scheduler's time.
"""

from typing import Any

from vllm.v1.request import RequestStatus


def skip_needless_allocation(scheduler: Any) -> None:
    groups = getattr(scheduler.kv_cache_config, "kv_cache_groups", ())
    specs: Any = [getattr(group, "kv_cache_spec", None) for group in groups]
    # Other kinds of cache also free or copy blocks as they go.
    if [type(each).__name__ for each in specs] != [
        "FullAttentionSpec"
    ] or scheduler.num_lookahead_tokens:
        return
    manager, size = scheduler.kv_cache_manager, specs[0].block_size
    allocate, no_blocks = manager.allocate_slots, manager.empty_kv_cache_blocks
    running = RequestStatus.RUNNING

    def allocate_slots(request: Any, tokens: int, *args: Any, **options: Any) -> Any:
        # A block's first token needs a new one, and its last makes it worth caching.
        is_inside = (request.num_computed_tokens + 1) % size > 1
        if tokens == 1 and is_inside and request.status is running:
            return no_blocks
        return allocate(request, tokens, *args, **options)

    manager.allocate_slots = allocate_slots
