"""The gateway's settings, checked by `cli` and frozen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class GatewaySettings:
    default_model: str | None
    fallback_model: str | None
    aliases: Mapping[str, str]
    default_max_tokens: int | None
    api_keys: tuple[str, ...] = field(repr=False)
    cors_origins: tuple[str, ...]
    max_body_bytes: int
    worker_concurrency: int
    stream_interval: int
    conv_templates: Mapping[str, dict[str, Any]]  # by model name; "" is for every model
