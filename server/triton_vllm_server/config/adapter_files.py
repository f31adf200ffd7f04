"""`multi_lora.json` and the adapter folders that it names."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from triton_vllm_protocol.uploads import ADAPTER_CONFIG, ADAPTER_WEIGHTS, TEMPLATE_FILES
from triton_vllm_protocol.values import brief
from triton_vllm_server.config import hub
from triton_vllm_server.config.files import FileState, states_of
from triton_vllm_server.config.fingerprints import fingerprint_of
from triton_vllm_server.config.peft_config import check_features, rank_of, scaling_of
from triton_vllm_server.config.settings import Settings, SettingsError, read_json_object
from triton_vllm_server.config.uploads import uploaded
from triton_vllm_server.config.weight_files import damage_in

TABLE = "multi_lora.json"
ON_THE_HUB = "hf://"
"""Without it, a folder that has gone missing could be taken for a stranger's repository."""
_RETRY_SECONDS = 60
_WEIGHTS = (ADAPTER_WEIGHTS, "adapter_model.bin", "adapter_model.pt")


class Source(NamedTuple):
    """An adapter's folder as it is now. Two are equal while nothing in it has changed."""

    folder: Path | None
    files: tuple[tuple[Path, FileState], ...] = ()
    fault: str = f"its entry in {TABLE} is not the path of a readable folder"  # if it has no folder


class AdapterCopy(NamedTuple):
    rank: int
    fingerprint: str
    chat_template: str | None  # that it was trained with, if its trainer saved one


def on_its_base_model(settings: Settings) -> Settings:
    """If `model` names an adapter, that becomes the default one of the model that it names."""
    named, revision = settings.engine_args["model"], settings.engine_args.get("revision")
    is_local = os.path.exists(folder := settings.locate(named))
    source = str(folder) if is_local else named
    if hub.file_of(source, "config.json", revision) or not (
        file := hub.file_of(source, ADAPTER_CONFIG)
    ):
        return settings
    config, name = read_json_object(file), Path(source).name
    if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
        raise SettingsError(
            f"{name} is a LoRA adapter that names no base model. Serve it on its own: "
            f"llm-server --model BASE_MODEL --lora NAME={named}, or list it in {TABLE}"
        )
    if revision:
        raise SettingsError(f"model.json: revision cannot go with an adapter, which {name} is")
    given = {"model": base} | ({"revision": config["revision"]} if config.get("revision") else {})
    return dataclasses.replace(
        settings,
        engine_args={**settings.engine_args, **given},
        adapter=source if is_local else ON_THE_HUB + named,
        default_lora=settings.default_lora or name,
    )


def read_sources(settings: Settings) -> dict[str, Source]:
    """The table's entries outrank uploads."""
    paths: dict[str, object] = {name: str(at) for name, at in uploaded(settings.uploads).items()}
    if settings.adapter:
        paths[Path(settings.adapter).name] = settings.adapter
    if (table := settings.folder / TABLE).exists():
        paths |= read_json_object(table)
    return {name: _look_at(settings, path) for name, path in paths.items()}


def _look_at(settings: Settings, path: object) -> Source:
    if not isinstance(path, str) or not path:
        return Source(None)
    try:
        if path.startswith(ON_THE_HUB):
            found = _fetched(path.removeprefix(ON_THE_HUB), time.monotonic() // _RETRY_SECONDS)
            if isinstance(found, SettingsError):
                return Source(None, fault=str(found))
            path = str(found)
        folder = settings.locate(path)
        return Source(
            folder, tuple(states_of(folder, (ADAPTER_CONFIG, *_WEIGHTS, *TEMPLATE_FILES)).items())
        )
    except (OSError, ValueError, RuntimeError):  # unreadable, a NUL, or an unknown ~user
        return Source(None)


@functools.lru_cache(1024)
def _fetched(repository: str, _period: float) -> Path | SettingsError:
    try:
        hub.download(repository, ADAPTER_CONFIG)
        for name in TEMPLATE_FILES:
            with contextlib.suppress(SettingsError):
                hub.download(repository, name)
        return hub.download(repository, ADAPTER_WEIGHTS).parent
    except SettingsError as error:
        return error


def copy_adapter(source: Source, target: Path, max_bytes: int) -> AdapterCopy:
    """Copy the adapter's files to a new folder, and check what can be without an engine.

    vLLM reads an adapter again whenever it has dropped it from memory, in the middle of a step,
    where a missing or changed file would kill the engine or change running answers.
    """
    if source.folder is None:
        raise SettingsError(source.fault)
    names = [file.name for file, _ in source.files]
    if not source.folder.is_dir():
        raise SettingsError(f"its folder {brief(source.folder.name)} does not exist")
    weights = next((name for name in _WEIGHTS if name in names), None)
    if ADAPTER_CONFIG not in names or weights is None:
        raise SettingsError(
            f"its folder has no {ADAPTER_WEIGHTS if ADAPTER_CONFIG in names else ADAPTER_CONFIG}"
        )
    size = sum(state.size for _, state in source.files)
    if size > max_bytes:
        raise SettingsError(f"it has {size} bytes, where max_lora_bytes is {max_bytes}")
    try:
        target.mkdir(parents=True)  # a cleaner of old temporary files may have been by
        for name in names:
            shutil.copyfile(source.folder / name, target / name)
    except OSError as error:
        raise SettingsError(f"its files could not be copied: {error.strerror}") from None
    check_features(config := read_json_object(target / ADAPTER_CONFIG))
    if damage := damage_in(target / weights):
        raise SettingsError(damage)
    template = _chat_template(target)
    with (target / weights).open("rb") as file:
        content = hashlib.file_digest(file, "sha256").digest()
    fingerprint = fingerprint_of(content, scaling_of(config), template)
    return AdapterCopy(rank_of(config), fingerprint, template)


def _chat_template(folder: Path) -> str | None:
    for file in (folder / name for name in TEMPLATE_FILES if (folder / name).exists()):
        if file.suffix == ".jinja":
            return file.read_text("utf-8-sig")
        match read_json_object(file).get("chat_template"):
            case str(template):
                return template
            case list(named):
                return next((e["template"] for e in named if e["name"] == "default"), None)
    return None


def listed_ranks(settings: Settings) -> list[int]:
    """The rank of each listed adapter that has a readable one."""
    try:
        sources = read_sources(settings)
    except SettingsError:
        return []
    ranks = []
    for folder, *_ in sources.values():
        with contextlib.suppress(SettingsError):
            ranks += [rank_of(read_json_object(folder / ADAPTER_CONFIG))] if folder else []
    return ranks
