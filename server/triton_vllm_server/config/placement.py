"""Which devices an engine gets, and how many others share them."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from triton_vllm_protocol.values import brief
from triton_vllm_server.config.repository import (
    InstanceGroup,
    TritonConfig,
    read_configs,
    settings_folders,
)
from triton_vllm_server.config.settings import Settings, SettingsError, read_settings

_PARALLEL_SIZES: Final = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_ON_ONE_GPU: Final = ("KIND_GPU", "KIND_AUTO")
_ID_LIST: Final = re.compile(r"\s*\d+\s*(,\s*\d+\s*)*", re.ASCII)


@dataclass(frozen=True)
class Placement:
    """GPUs are numbered as Triton sees them."""

    visible_gpus: tuple[int, ...] | None = None  # None: all
    gpus: tuple[int | str, ...] = (0,)  # those that it uses, if the machine has any
    instances: int = 1  # of this model
    may_spread: bool = True  # over several devices
    engines: int = 1  # of the whole repository
    engines_on_its_gpus: int = 1  # with this one


_Gpus = tuple[int | str, ...] | None
"""Of one engine. With None, there is one of it on every GPU."""


def place(settings: Settings, config: TritonConfig, gpu: int | None) -> Placement:
    """`gpu` is the device of a KIND_GPU instance."""
    visible = _listed_gpus(settings, config) if gpu is None else (gpu,)
    gpus, own = _used_gpus(settings, visible), list(_engines(settings, config))
    everyone = own.copy()
    for folder, version, other in _models(settings.model_folder.parent):
        with contextlib.suppress(SettingsError):  # that model's own load reports it
            if folder != settings.model_folder:
                everyone += list(_engines(read_settings(version), other))
    return Placement(
        visible_gpus=visible,
        gpus=gpus,
        instances=len(own),
        may_spread=gpu is None and len(own) == 1,
        engines=len(everyone),
        engines_on_its_gpus=sum(each is None or bool({*each} & {*gpus}) for each in everyone),
    )


def instances_of(repository: Path) -> Iterator[tuple[str, Settings, Placement]]:
    """Of every model. One that Triton puts on every GPU counts once."""
    for folder, version, config in _models(repository):
        try:
            settings = read_settings(version)
        except SettingsError as error:
            raise SettingsError(f"{folder.name}: {error}") from None
        for group in config.instance_group or [InstanceGroup()]:
            gpus: list[int | None] = [*group.gpus] if group.kind in _ON_ONE_GPU else []
            for gpu in (gpus or [None]) * max(group.count, 1):
                yield folder.name, settings, place(settings, config, gpu)


def _models(repository: Path) -> Iterator[tuple[Path, Path, TritonConfig]]:
    """Each one's folder, newest version and config."""
    for folder, config in read_configs(repository):
        if versions := settings_folders(folder):
            yield folder, max(versions, key=lambda each: (len(each.name), each.name)), config


def _engines(settings: Settings, config: TritonConfig) -> Iterator[_Gpus]:
    for group in config.instance_group or [InstanceGroup()]:
        engines: list[_Gpus] = [(each,) for each in group.gpus] or [None]
        if group.kind not in _ON_ONE_GPU:
            engines = [_used_gpus(settings, _listed_gpus(settings, config))]
        yield from engines * max(group.count, 1)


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
