"""Gives each engine its bytes of main memory or of its GPUs. It does no I/O.

Sizes are bytes on each of an engine's devices.
"""

from collections.abc import Iterable, Sequence
from typing import Final

from msgspec import Struct

MAIN_MEMORY: Final = "main memory"
_MIB: Final = 1 << 20
CUDA_CONTEXT: Final = 640 * _MIB
"""Of each process on a GPU. vLLM counts its share without it."""
VLLM_SHARE: Final = 0.92
"""Of a GPU, as `vllm serve` takes it. The rest is for what no estimate foresees."""
_TRITON_ON_A_GPU: Final = CUDA_CONTEXT + 64 * _MIB  # with its pool
_VLLMS_CODE: Final = 900 * _MIB  # which all engines share with the warm parent
_UNBUDGETED_SHARE: Final = 0.8
_CACHE_SHARE: Final = 1 / 8  # of the main memory that the weights leave. There is other work too
_LEAST_CACHE: Final = 64 * _MIB


class Room(Struct, frozen=True):
    """Where an engine runs."""

    devices: tuple[str, ...] = (MAIN_MEMORY,)
    total: int = 0  # or 0, if it has none of its own
    budget: int | None = None
    engines: int = 1  # that the repository puts there, with this one
    on_demand: bool = False
    share: float | None = None  # of the total, if its model.json sets one

    @property
    def is_gpu(self) -> bool:
        return MAIN_MEMORY not in self.devices


class Demand(Struct, frozen=True, kw_only=True):
    """What an engine would take, by its configuration alone."""

    room: Room = Room()
    weights: int = 0
    work: int = 0  # activations and graphs, or on a CPU its processes
    one_context: int = 0  # of KV cache
    all_contexts: int = 0  # as many as a batch could fill
    cache: int | None = None  # if its model.json sets one


class Allotment(Struct, frozen=True):
    devices: tuple[str, ...] = (MAIN_MEMORY,)
    size: int = 0
    limit: int = 0  # for all engines together: the budget, or else what the device has
    shared: int = 0  # the part of the limit that none of them gets
    cache: int = 0
    is_measured: bool = False  # vLLM measures what is left of `size`, and `cache` is an estimate

    @property
    def room(self) -> int:
        return self.limit - self.shared


def main_memory_for(room: Room) -> float:
    """Models on demand take turns with all of it."""
    total = room.budget - _VLLMS_CODE if room.budget else room.total
    own = total if room.on_demand else total / room.engines
    return min(own, room.total * (room.share or 1))


def allot(own: Demand, others: Iterable[Demand]) -> Allotment:
    """`others` are all the server's other engines, awake or not."""
    room = own.room
    if not room.is_gpu:
        spare = (main_memory_for(room) - own.weights) * _CACHE_SHARE
        cache = own.cache or int(max(own.one_context, min(own.all_contexts, spare), _LEAST_CACHE))
        limit = room.budget or int(room.total * _UNBUDGETED_SHARE)
        return Allotment(room.devices, own.weights + own.work + cache, limit, _VLLMS_CODE, cache)
    if not room.total:  # such as a head node whose workers are all elsewhere
        return Allotment(room.devices, is_measured=True)
    limit, others = min(room.budget or room.total, room.total), list(others)
    usable = min(int(room.total * VLLM_SHARE) + CUDA_CONTEXT, limit - _TRITON_ON_A_GPU)
    beside = [[each for each in others if device in each.room.devices] for device in room.devices]
    if is_alone := not any(beside) and _is_flexible(own):
        size = max(usable, own.weights)  # whether a context fits as well is for vLLM to say
    else:
        size = min(_size_among(own, each, usable) for each in beside)
    cache = own.cache or max(size - _without_cache(own), 0)
    is_measured = not own.cache and (is_alone or room.share is not None)
    return Allotment(room.devices, size, limit, _TRITON_ON_A_GPU, cache, is_measured)


def _size_among(own: Demand, others: list[Demand], usable: int) -> int:
    """Those that stay awake leave room for any one that does not, and for more if they fit."""
    sleepers = sorted((each for each in others if each.room.on_demand), key=_least)
    if own.room.on_demand:
        left = usable - sum(
            _size_among(each, [own, *others[:place], *others[place + 1 :]], usable)
            for place, each in enumerate(others)
            if not each.room.on_demand
        )
        return _divide(_with_those_that_fit([own], sleepers, left), left)[0]
    group = [own, *(each for each in others if not each.room.on_demand), *sleepers[-1:]]
    return _divide(_with_those_that_fit(group, sleepers[:-1], usable), usable)[0]


def _with_those_that_fit(group: list[Demand], more: Sequence[Demand], room: int) -> list[Demand]:
    for each in more:
        if sum(map(_least, [*group, each])) <= room:
            group = [*group, each]
    return group


def _divide(group: Sequence[Demand], room: int) -> list[int]:
    """What their least sizes leave goes by their weights, to each as far as it has a use for it."""
    sizes = list(map(_least, group))
    wants = {
        place: max(each.all_contexts - each.one_context, 0)
        for place, each in enumerate(group)
        if _is_flexible(each)
    }
    weights = {place: group[place].weights + 1 for place in wants}
    for place in sorted(wants, key=lambda place: wants[place] / weights[place]):
        part = max(room - sum(sizes), 0) * weights[place] // sum(weights.values())
        sizes[place] += min(wants[place], part)
        del weights[place]
    return sizes


def _is_flexible(demand: Demand) -> bool:
    return not demand.cache and demand.room.share is None


def _without_cache(demand: Demand) -> int:
    return CUDA_CONTEXT + demand.weights + demand.work


def _least(demand: Demand) -> int:
    if not demand.cache and demand.room.share is not None:
        return CUDA_CONTEXT + int(demand.room.total * demand.room.share)
    return _without_cache(demand) + (demand.cache or max(demand.one_context, _LEAST_CACHE))
