"""Starlette's router, with routes that admit a request and end it properly whatever happens."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from triton_vllm_gateway.http.body import read_body
from triton_vllm_gateway.http.browsers import check_host, check_origin
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import HeldStream
from triton_vllm_gateway.keys.ring import KeyRing
from triton_vllm_gateway.metrics import GatewayMetrics
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_protocol.budget import Budget
from triton_vllm_protocol.dialects.codec import JSON
from triton_vllm_protocol.dialects.errors import PLAIN_ERRORS, ErrorFormat, HttpRefusal
from triton_vllm_protocol.errors import InternalError, TritonVLLMError, UnavailableError
from triton_vllm_protocol.values import brief, suggest

logger: Final = logging.getLogger(__name__)

HUNG_UP: Final = 499  # as nginx logs it


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    handler: Callable[[ApiRequest], Awaitable[Response]]
    summary: str
    example: Mapping[str, Any] | None = None  # a JSON body; its fields make the OpenAPI schema
    errors: ErrorFormat = PLAIN_ERRORS
    needs_key: bool = True
    any_host: bool = False  # for probes, which come by the machine's address
    uploads: bool = False  # its handler reads the body, as that comes
    for_admins: bool = False  # for anyone else there is no such route


class Guards(NamedTuple):
    """What every route needs to admit a request and account for it."""

    keys: KeyRing
    metrics: GatewayMetrics
    buffers: Budget
    settings: GatewaySettings


def create_router(operations: Sequence[Operation], guards: Guards) -> Router:
    """Not a `Starlette` app, whose error middleware would wrap every streamed piece twice and
    still could not end a stream with an error."""

    def no_route(request: ApiRequest) -> HttpRefusal:
        path = request.scope["path"]
        shown = (each.path for each in operations if request.key.manages or not each.for_admins)
        return HttpRefusal(
            404, f"there is no route {brief(path)}{suggest(path, shown) or '; see /docs'}"
        )

    async def not_found(request: ApiRequest) -> Response:
        raise no_route(request)

    def route(operation: Operation) -> _GuardedRoute:
        methods = ", ".join(each.method for each in operations if each.path == operation.path)
        return _GuardedRoute(operation, methods, guards, no_route)

    rest = route(Operation("", "/{other}", not_found, "Any other method and path"))
    return Router(list(map(route, operations)), redirect_slashes=False, default=rest.handle)


class _GuardedRoute(Route):
    def __init__(
        self,
        operation: Operation,
        allowed: str,
        guards: Guards,
        no_route: Callable[[ApiRequest], HttpRefusal],
    ) -> None:
        """`allowed` has the methods of its path."""
        super().__init__(operation.path, operation.handler, methods=operation.method.split())
        self._operation, self._allowed, self._no_route = operation, allowed, no_route
        self._keys, self._metrics, self._buffers, self._settings = guards

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = ApiRequest(scope, self._buffers, receive)
        started, status = time.monotonic(), HUNG_UP
        try:
            with self._metrics.open_requests.track_inprogress():
                status = await self._answer(request, send)
        finally:
            seconds = time.monotonic() - started
            self._metrics.count_request(self._operation.method, self.path_format, status, seconds)
            if self._settings.access_log:
                # Without the query, where some clients put their key.
                line = f"{request.method} {request.scope['path'][:200]}"
                logger.info("%s", request.log_line(line, status, seconds))

    async def _answer(self, request: ApiRequest, send: Send) -> int:
        operation, error = self._operation, None
        stream: HeldStream | None = None
        try:
            await self._admit(request)
            if not operation.uploads:
                request.content = await read_body(request, self._settings.max_body_bytes)
            body = request.content  # which a handler may replace
            with nullcontext() if operation.uploads else request.cancelled_on_disconnect():
                while True:
                    try:
                        response = await operation.handler(request)
                        if isinstance(response, HeldStream):
                            response.started = bool(stream and stream.started)
                            stream = response
                        await request.respond(response, send)
                        return response.status_code
                    except TritonVLLMError as failure:
                        if (stream and stream.has_content) or not request.falls_back(failure):
                            raise
                        request.content = body
        except ClientDisconnect:
            return HUNG_UP
        except TritonVLLMError as failure:
            error = failure.without_frames()
        except asyncio.CancelledError:  # the shutdown's grace period is over
            error = UnavailableError("the gateway is stopping")
        except Exception:
            logger.exception("request %r to %r failed", request.id, request.scope["path"])
            error = InternalError("the gateway failed; see its log")
        finally:
            request.end(failed=error is not None)
        if stream and stream.started:
            logger.warning("the stream of request %r broke off: %r", request.id, str(error))
            await stream.break_off(operation.errors.event(error), send)
        else:
            await request.respond(_error_response(operation.errors, error), send)
        return operation.errors.status(error)

    async def _admit(self, request: ApiRequest) -> None:
        if self._operation.needs_key:
            request.key = await self._keys.identify(request.headers)
        if not (self._keys.are_required or self._operation.any_host):
            check_host(request, self._settings)
        if self._operation.for_admins and not request.key.manages:
            raise self._no_route(request)
        if self.methods and request.method not in self.methods:
            allowed = self._allowed
            raise HttpRefusal(405, f"{self.path_format} takes {allowed}", {"allow": allowed})
        check_origin(request, self._settings)


def _error_response(errors: ErrorFormat, error: TritonVLLMError) -> Response:
    headers = {"retry-after": "1"} if error.retryable else None
    headers = error.headers if isinstance(error, HttpRefusal) else headers
    return Response(errors.body(error), errors.status(error), headers, JSON)
