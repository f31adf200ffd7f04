"""The gateway's settings, checked by `cli` and frozen."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class GatewaySettings:
    default_model: str | None
    fallback_model: str | None
    aliases: Mapping[str, str]
    default_max_tokens: int | None
    api_keys: tuple[str, ...] = field(repr=False)  # of the environment
    api_key_file: Path | None
    share_prefix_cache: bool
    deployment: str | None
    keep_seconds: float
    max_stored_bytes: int
    store_responses: bool
    host: str
    grpc_port: int | None
    allowed_hosts: tuple[str, ...]
    access_log: bool
    cors_origins: tuple[str, ...]
    max_body_bytes: int
    max_buffered_bytes: int
    fastchat_concurrency: int
    stream_interval: int
    conv_templates: Mapping[str, dict[str, Any]]  # by model name; "" is for every model
