"""Tells the keeper of blocks when a request ends, and before one is looked up in the cache.

Every release needs it: vLLM's own offloading refuses a CPU.
"""

from typing import Any

from triton_vllm_server.engine.lasting import keeping
from triton_vllm_server.engine.lasting.settings import LASTING_CACHE


def keep_blocks(scheduler: Any, *, has_lanes: bool) -> None:
    if not keeping.shared:
        return
    config, manager = scheduler.vllm_config, scheduler.kv_cache_manager
    sizes = {each.kv_cache_spec.block_size for each in scheduler.kv_cache_config.kv_cache_groups}
    is_possible = manager.enable_caching and sizes == {scheduler.block_size}
    if not (is_possible and (settings := config.additional_config.get(LASTING_CACHE))):
        return
    keeper = keeping.Keeper(scheduler, keeping.shared.pop(), *settings)
    usual_free, usual_look_up = manager.free, manager.get_computed_blocks

    def free(request: Any) -> Any:
        keeper.keep(request, has_lanes=has_lanes)
        return usual_free(request)

    def look_up(request: Any) -> Any:
        keeper.restore(request)
        return usual_look_up(request)

    manager.free, manager.get_computed_blocks = free, look_up
