"""Starlette's router, with routes that admit a request and end it properly whatever happens."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from triton_vllm_gateway.http.body import read_body
from triton_vllm_gateway.http.errors import ErrorFormat, HttpRefusal
from triton_vllm_gateway.http.keys import KeyRing
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import JSON, HeldStream
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_protocol.errors import InternalError, TritonVLLMError, UnavailableError
from triton_vllm_protocol.values import brief, suggest

logger: Final = logging.getLogger(__name__)


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    handler: Callable[[ApiRequest], Awaitable[Response]]
    summary: str
    example: Mapping[str, Any] | None = None  # a body; its fields make the OpenAPI schema
    errors: ErrorFormat = ErrorFormat()  # noqa: RUF009 (frozen)
    needs_key: bool = True


def create_router(operations: Sequence[Operation], settings: GatewaySettings) -> Router:
    """Not a `Starlette` app, whose error middleware would wrap every streamed piece twice and
    still could not end a stream with an error."""
    keys = KeyRing(settings.api_keys)

    async def not_found(request: ApiRequest) -> Response:
        path = request.scope["path"]
        hint = suggest(path, (operation.path for operation in operations)) or "; see /docs"
        raise HttpRefusal(404, f"there is no route {brief(path)}{hint}")

    *routes, rest = (
        _GuardedRoute(operation, keys, settings.max_body_bytes)
        for operation in (*operations, Operation("", "/", not_found, "Any other method and path"))
    )
    return Router(routes, redirect_slashes=False, default=rest.handle)


class _GuardedRoute(Route):
    def __init__(self, operation: Operation, keys: KeyRing, max_body_bytes: int) -> None:
        super().__init__(operation.path, operation.handler, methods=operation.method.split())
        self._operation = operation
        self._keys = keys
        self._max_body_bytes = max_body_bytes

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = ApiRequest(scope, receive)
        response = None
        try:
            await self._admit(request)
            request.content = await read_body(request, self._max_body_bytes)
            with request.cancelled_on_disconnect():
                response = await self._operation.handler(request)
                return await request.respond(response, send)
        except ClientDisconnect:
            return None
        except TritonVLLMError as failure:
            error = failure
        except asyncio.CancelledError:  # the shutdown's grace period is over
            error = UnavailableError("the gateway is stopping")
        except Exception:
            logger.exception("request %r to %r failed", request.id, scope["path"])
            error = InternalError("the gateway failed; see its log")
        if isinstance(response, HeldStream) and response.started:
            logger.warning("the stream of request %r broke off: %r", request.id, str(error))
            return await response.break_off(self._operation.errors.event(error), send)
        return await request.respond(self._operation.errors.response(error), send)

    async def _admit(self, request: ApiRequest) -> None:
        method, headers = self._operation.method, request.headers
        if self._operation.needs_key:
            request.key_name = await self._keys.identify(headers)
        if self.methods and request.method not in self.methods:
            raise HttpRefusal(405, f"{self.path_format} takes {method}", {"allow": method})
        # Any web page may post a form here without asking CORS first. It cannot post JSON.
        from_a_page = method == "POST" and "origin" in headers
        if from_a_page and not headers.get("content-type", "").lower().startswith(JSON):
            raise HttpRefusal(415, f"a browser must send Content-Type: {JSON}")
