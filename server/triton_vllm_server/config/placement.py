"""Which devices an engine gets, and what part of their memory."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple

from triton_vllm_protocol.values import brief
from triton_vllm_server.config.repository import (
    InstanceGroup,
    TritonConfig,
    read_configs,
    settings_folders,
)
from triton_vllm_server.config.settings import Settings, SettingsError, read_settings

_GPU_MEMORY: Final = 0.9
"""The part of a GPU that all its engines take together."""
_PARALLEL_SIZES: Final = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_ID_LIST: Final = re.compile(r"\s*\d+\s*(,\s*\d+\s*)*", re.ASCII)


@dataclass(frozen=True)
class Placement:
    """GPUs are numbered as Triton sees them."""

    visible_gpus: tuple[int, ...] | None = None  # None: all
    gpus: tuple[int | str, ...] = (0,)  # those that it uses, if the machine has any
    instances: int = 1  # of this model
    may_spread: bool = True  # over several devices
    memory_share: float = 1.0  # of main memory
    gpu_share: float | None = None  # of each of its GPUs; None if it has them to itself


class _Tenant(NamedTuple):
    gpus: tuple[int | str, ...] | None  # None: there is one of it on every GPU
    share: float | None  # as its model.json sets it


def place(settings: Settings, config: TritonConfig, gpu: int | None) -> Placement:
    """`gpu` is the device of a KIND_GPU instance."""
    visible = _listed_gpus(settings, config) if gpu is None else (gpu,)
    gpus = _used_gpus(settings, visible)
    own = list(_tenants(settings, config))
    others = list(_other_models(settings.model_folder))
    tenants = own + [tenant for model in others for tenant in model]
    shares = [share for each in gpus if (share := _share_of(each, tenants)) is not None]
    return Placement(
        visible_gpus=visible,
        gpus=gpus,
        instances=len(own),
        may_spread=gpu is None and len(own) == 1,
        memory_share=1 / (1 + len(others)) / len(own),
        gpu_share=min(shares, default=None),
    )


def _share_of(gpu: int | str, tenants: list[_Tenant]) -> float | None:
    """An even part of what the engines with a share of their own leave."""
    shares = [each.share for each in tenants if each.gpus is None or gpu in each.gpus]
    if len(shares) < 2 or None not in shares:
        return None
    return round((_GPU_MEMORY - sum(filter(None, shares))) / shares.count(None), 4)


def _other_models(model: Path) -> Iterator[list[_Tenant]]:
    for folder, config in read_configs(model.parent):
        versions = settings_folders(folder)
        if versions and folder != model:
            newest = max(versions, key=lambda version: (len(version.name), version.name))
            with contextlib.suppress(SettingsError):  # that model's own load reports it
                yield list(_tenants(read_settings(newest), config))


def _tenants(settings: Settings, config: TritonConfig) -> Iterator[_Tenant]:
    share = _number(settings, "gpu_memory_utilization")
    for group in config.instance_group or [InstanceGroup()]:
        if group.kind in ("KIND_GPU", "KIND_AUTO"):
            tenants = [_Tenant((each,), share) for each in group.gpus] or [_Tenant(None, share)]
        else:
            tenants = [_Tenant(_used_gpus(settings, _listed_gpus(settings, config)), share)]
        yield from tenants * max(group.count, 1)


def _listed_gpus(settings: Settings, config: TritonConfig) -> tuple[int, ...] | None:
    if not (text := config.parameter("GPU_DEVICE_IDS")):
        return None
    ids = tuple(map(int, text.split(","))) if _ID_LIST.fullmatch(text) else ()
    if not ids or len(set(ids)) < len(ids):
        raise SettingsError(
            f"config.pbtxt: GPU_DEVICE_IDS must be distinct numbers, as in 0,1, not {brief(text)}"
        )
    if len(ids) < (needed := _local_workers(settings)):
        raise SettingsError(
            f"config.pbtxt: GPU_DEVICE_IDS names {len(ids)} of the {needed} GPUs that "
            "model.json spreads the model over"
        )
    return ids


def _used_gpus(settings: Settings, visible: tuple[int, ...] | None) -> tuple[int | str, ...]:
    """vLLM takes `device_ids`, or else the first devices, from among those that it sees."""
    chosen = settings.engine_args.get("device_ids", list(range(_local_workers(settings))))
    words = re.findall(r"[\w-]+", str(chosen))  # of a list, or of its text
    ids = [int(word) if word.isdecimal() else word for word in words]
    seen: dict[int | str, int] = dict(enumerate(visible or ()))
    return tuple(seen.get(each, each) for each in ids)


def _local_workers(settings: Settings) -> int:
    workers = math.prod(_number(settings, name) or 1 for name in _PARALLEL_SIZES)
    return int(min(max(workers // (_number(settings, "nnodes") or 1), 1), 1024))


def _number(settings: Settings, name: str) -> float | None:
    """The engine refuses a mistyped value, by name."""
    try:
        value = float(settings.engine_args[name])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    return value if math.isfinite(value) else None
