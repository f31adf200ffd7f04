"""The ASGI app: admits a request, runs its route, and ends it properly whatever happens."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Final

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from triton_vllm_gateway.errors import Dialect, HttpRefusal, headers_of
from triton_vllm_gateway.exchange import JSON, CallerLeft, Exchange
from triton_vllm_gateway.keys import KeyRing
from triton_vllm_gateway.openapi import describe
from triton_vllm_gateway.routes import Route
from triton_vllm_gateway.settings import Settings
from triton_vllm_protocol.errors import InternalError, TritonVLLMError, UnavailableError
from triton_vllm_protocol.values import brief, suggest

logger: Final = logging.getLogger(__name__)


def create_app(sections: Mapping[str, Sequence[Route]], settings: Settings) -> ASGIApp:
    routes = [route for section in sections.values() for route in section]
    app = App([*routes, *describe(sections, guarded=bool(settings.api_keys))], settings)
    if not settings.cors_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=settings.cors_origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        expose_headers=("retry-after", "x-request-id"),
    )


class App:
    def __init__(self, routes: Sequence[Route], settings: Settings) -> None:
        self._routes = {route.path: route for route in routes if "{" not in route.path}
        self._prefixes = {r.path.partition("{")[0]: r for r in routes if "{" in r.path}
        self._keys = KeyRing(settings.api_keys)
        self._max_body_bytes = settings.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        route = self._find(exchange.path)
        dialect = route.dialect if route else Dialect()
        try:
            route = self._admit(exchange, route)
            await exchange.read_body(self._max_body_bytes)
            await _run_while_connected(route, exchange)
        except CallerLeft:
            pass
        except TritonVLLMError as error:
            await _report(error, exchange, dialect)
        except asyncio.CancelledError:  # the shutdown's grace period is over
            await _report(UnavailableError("the gateway is stopping"), exchange, dialect)
        except Exception:
            logger.exception("request %r to %r failed", exchange.request_id, exchange.path)
            await _report(InternalError("the gateway failed; see its log"), exchange, dialect)

    def _find(self, path: str) -> Route | None:
        by_prefix = (route for prefix, route in self._prefixes.items() if path.startswith(prefix))
        return self._routes.get(path) or next(by_prefix, None)

    def _admit(self, exchange: Exchange, route: Route | None) -> Route:
        headers = exchange.headers
        if (route is None or route.needs_key) and not self._keys.admits(headers):
            # Asked for Basic, a browser prompts for the key: right for a page, not for a script.
            scheme = "Basic" if "text/html" in headers.get("accept", "") else "Bearer"
            challenge = {"www-authenticate": f'{scheme} realm="llm-gateway"'}
            raise HttpRefusal(401, "send a valid API key as `Authorization: Bearer KEY`", challenge)
        if route is None:
            hint = suggest(exchange.path, self._routes) or "; see /docs"
            raise HttpRefusal(404, f"there is no route {brief(exchange.path)}{hint}")
        if exchange.method != route.method and (exchange.method, route.method) != ("HEAD", "GET"):
            raise HttpRefusal(405, f"{route.path} takes {route.method}", {"allow": route.method})
        # Any web page may post a form here without asking CORS first. It cannot post JSON.
        is_json = headers.get("content-type", "").lower().startswith(JSON)
        if route.method == "POST" and "origin" in headers and not is_json:
            raise HttpRefusal(415, f"a browser must send Content-Type: {JSON}")
        return route


async def _run_while_connected(route: Route, exchange: Exchange) -> None:
    """A hang-up cancels the handler, which leaves its SDK call and so frees the engine."""
    handling = asyncio.current_task()
    assert handling is not None
    left = False

    async def watch() -> None:
        nonlocal left
        await exchange.until_disconnected()
        if not exchange.ended:
            left = handling.cancel()

    watching = asyncio.create_task(watch())
    try:
        await route.handler(exchange)
    except asyncio.CancelledError:
        if left:
            raise CallerLeft from None
        raise
    finally:
        watching.cancel()


async def _report(error: TritonVLLMError, exchange: Exchange, dialect: Dialect) -> None:
    if not exchange.started:
        status, body = dialect.error_reply(error)
        await exchange.reply(status, body, headers=headers_of(error))
    elif not exchange.ended:
        logger.warning("the stream of request %r broke off: %r", exchange.request_id, str(error))
        # Left unfinished, the reply makes uvicorn close the connection without the last chunk.
        if (last_words := dialect.error_in_stream(error)) is not None:
            await exchange.end(last_words)
