"""The gateway's settings, checked by `cli` and frozen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Naming:
    default_model: str | None = None
    fallback_model: str | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class WorkerSettings:
    controller_address: str | None  # None: do not register
    worker_address: str | None
    concurrency: int
    stream_interval: int
    conv_templates: Mapping[str, dict[str, Any]]  # by model name; "" is for every model


@dataclass(frozen=True)
class Settings:
    naming: Naming
    worker: WorkerSettings
    api_keys: tuple[str, ...] = field(repr=False)
    cors_origins: tuple[str, ...]
    max_body_bytes: int
    default_max_tokens: int | None
