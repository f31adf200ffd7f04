"""`model.json`: the backend's own settings, checked here, and vLLM's, passed on."""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.sizes import (
    MAX_JSON_ITEMS,
    MAX_PROMPT_BYTES,
    check_json_items,
    check_size,
)
from triton_vllm_protocol.values import Reader, boolean, integer, number, one_of, refusal, string

ON_DEMAND_VARIABLE = "TRITON_VLLM_ON_DEMAND"
IDLE_TIMEOUT_VARIABLE = "TRITON_VLLM_IDLE_TIMEOUT"
MAX_MEMORY_VARIABLE = "TRITON_VLLM_MAX_MEMORY"
CACHE_DIR_VARIABLE = "TRITON_VLLM_KV_CACHE_DIR"
CACHE_SIZE_VARIABLE = "TRITON_VLLM_KV_CACHE_SIZE"
DEPLOYMENT_VARIABLE = "TRITON_VLLM_DEPLOYMENT"
FOLLOW_FILES_VARIABLE = "TRITON_VLLM_FOLLOW_FILES"
"""If set, a model takes up changes to its `model.json`, and frees its engine when that is gone."""

_MIB = 1 << 20
_MAX_FILE_BYTES = 16 * _MIB
_size = integer(1, 1 << 40)
_seconds = number(0, 1e9)
_gibibytes = number(0, 1 << 20, above_low=True)


class SettingsError(Exception):
    """A model's files are wrong. The message is whole, so no traceback is needed."""


def _read_bits(name: str, value: Any) -> int:
    if type(value) is not int or value not in (4, 8):
        raise refusal(name, "4 or 8", value)
    return value


def _setting(default: Any, reader: Reader[Any]) -> Any:
    return field(default=default, metadata={"reader": reader})


@dataclass(frozen=True, kw_only=True)
class Settings:
    folder: Path  # the model's version folder, which relative paths start from
    engine_args: Mapping[str, Any]
    max_memory: int | None = None  # the server's budget for all its engines, in bytes
    cache_dir: Path | None = None  # for blocks of the KV cache, in place of the server's own folder
    cache_size: int | None = None  # of those, in bytes
    uploads: Path | None = None  # the folder of the adapters that gateways have sent

    adapter: str | None = None  # that `model` named, in place of its base model
    least_lora_rank: int = 0  # of the adapters that serve on, though their files have changed
    max_num_queued_reqs: int = _setting(10_000, integer(0, 1 << 31))  # 0 is no limit
    max_queued_bytes: int = _setting(1024 * _MIB, _size)
    max_prompt_bytes: int = _setting(MAX_PROMPT_BYTES, _size)
    max_json_bytes: int = _setting(32 * _MIB, _size)
    max_json_items: int = _setting(MAX_JSON_ITEMS, _size)
    max_n: int = _setting(128, integer(1, 16_384))
    max_tools: int = _setting(512, _size)
    max_schema_bytes: int = _setting(_MIB, _size)
    max_grammar_seconds: int = _setting(10, integer(1, 86_400))
    max_reply_logprobs: int = _setting(1 << 20, _size)
    max_images: int = _setting(32, _size)
    max_image_bytes: int = _setting(20 * _MIB, _size)
    max_image_pixels: int = _setting(50_000_000, _size)
    max_total_image_pixels: int = _setting(200_000_000, _size)
    max_audio_bytes: int = _setting(128 * _MIB, _size)
    max_audio_seconds: int = _setting(2 * 3600, _size)
    max_lora_bytes: int = _setting(4096 * _MIB, _size)
    max_unread_bytes: int = _setting(128 * _MIB, integer(8 * _MIB, 1 << 40))
    on_demand: bool = _setting(False, boolean)
    idle_timeout: float = _setting(0.0, _seconds)  # 0 is never
    load_timeout: float = _setting(600.0, _seconds)  # without progress; 0 is no limit
    stall_timeout: float = _setting(120.0, number(1, 86_400))
    final_flag_delay: float = _setting(0.025, number(0, 10))
    pin_triton_threads: bool | None = _setting(None, boolean)  # None: only the embedded Triton
    weight_bits: int | None = _setting(None, _read_bits)
    speculation: bool | None = _setting(None, boolean)  # None: only on a CPU
    default_lora: str | None = _setting(None, string(1, 256))
    enable_log_requests: bool = _setting(False, boolean)
    log_format: str = _setting("text", one_of("text", "json"))
    log_prompts: bool = _setting(False, boolean)
    max_log_len: int = _setting(200, integer(0, 1 << 31))

    @property
    def model_folder(self) -> Path:
        """`llm-server` also takes a `model.json` that lies there, with no version folder."""
        is_flat = not self.folder.name.isdecimal()
        return self.folder if is_flat else self.folder.parent

    @property
    def model_name(self) -> str:
        return self.model_folder.name

    def check_size(self, name: str, size: int, setting: str) -> None:
        check_size(name, size, setting, getattr(self, setting))

    def check_json_size(self, name: str, text: bytes) -> None:
        self.check_size(name, len(text), "max_json_bytes")
        check_json_items(name, text, self.max_json_items)

    def locate(self, path: str) -> Path:
        """A path beside `model.json`, or else from Triton's working directory."""
        named = Path(path).expanduser()
        beside = self.folder / named
        return named.absolute() if named.exists() and not beside.exists() else beside


READERS: Mapping[str, Reader[Any]] = {
    each.name: each.metadata["reader"] for each in dataclasses.fields(Settings) if each.metadata
}


def read_settings(folder: Path, uploads: Path | None = None) -> Settings:
    values = read_json_object(folder / "model.json")
    if not isinstance(values.get("model"), str) or not values["model"]:
        raise SettingsError('model.json needs "model": a Hugging Face id or a folder')
    if values.get("max_num_queued_reqs", 0) is None:
        values["max_num_queued_reqs"] = 0
    try:
        quiet = values.pop("disable_log_requests", None)  # the setting's older name
        if quiet is not None:
            values.setdefault("enable_log_requests", not boolean("disable_log_requests", quiet))
        given = {key: value for key, value in values.items() if value is not None}
        own = {key: read(key, given.pop(key)) for key, read in READERS.items() if key in given}
    except InvalidArgumentError as error:
        raise SettingsError(f"model.json: {error.message}") from None
    if own.get("idle_timeout"):
        own.setdefault("on_demand", True)
    return Settings(folder=folder, uploads=uploads, engine_args=given, **_server_wide() | own)


def _server_wide() -> dict[str, Any]:
    """From Triton's environment, which is where `llm-server` puts its flags."""
    found: dict[str, Any] = {}
    try:
        if text := os.environ.get(ON_DEMAND_VARIABLE):
            found["on_demand"] = text == "1" or (text != "0" and boolean(ON_DEMAND_VARIABLE, text))
        if text := os.environ.get(IDLE_TIMEOUT_VARIABLE):
            found["idle_timeout"] = _seconds(IDLE_TIMEOUT_VARIABLE, text)
        if text := os.environ.get(MAX_MEMORY_VARIABLE):
            found["max_memory"] = round(_gibibytes(MAX_MEMORY_VARIABLE, text) * 2**30)
        if text := os.environ.get(CACHE_DIR_VARIABLE):
            found["cache_dir"] = Path(text).expanduser().absolute()
        if text := os.environ.get(CACHE_SIZE_VARIABLE):
            found["cache_size"] = round(number(0, 1 << 20)(CACHE_SIZE_VARIABLE, text) * 2**30)
    except InvalidArgumentError as error:
        raise SettingsError(error.message) from None
    return found


def read_json_object(path: Path) -> dict[str, Any]:
    """Errors name the file without its folder, since some of them reach clients."""
    try:
        if not path.is_file():
            raise SettingsError(f"{path.name} is missing")
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise SettingsError(f"{path.name} is larger than {_MAX_FILE_BYTES // _MIB} MiB")
        value = json.loads(path.read_bytes())  # which takes a BOM and UTF-16 too
    except OSError as error:
        raise SettingsError(f"{path.name} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise SettingsError(f"{path.name} must hold a JSON object")
    return value
