"""What each dialect tells the app about its routes."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from triton_vllm_gateway.errors import Dialect
from triton_vllm_gateway.exchange import Exchange

Handler = Callable[[Exchange], Awaitable[None]]


@dataclass(frozen=True)
class Route:
    method: str
    path: str  # may end in one `{parameter}`, which takes the rest of the path
    handler: Handler
    summary: str
    example: Mapping[str, Any] | None = None  # a body; its fields make the OpenAPI schema
    dialect: Dialect = field(default_factory=Dialect)
    needs_key: bool = True
