"""Starlette's request, with an id, and an end when its caller leaves."""

import asyncio
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Final

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Send

from triton_vllm_protocol.values import parse_json, refusal

_REQUEST_ID: Final = re.compile(r"[ -~]{1,200}")


class ApiRequest(Request):
    content = b""  # the body, which is read before any handler runs
    key_name: str | None = None

    @cached_property
    def id(self) -> str:
        offered = self.headers.get("x-request-id", "")
        return offered if _REQUEST_ID.fullmatch(offered) else secrets.token_hex(16)

    @property
    def caller(self) -> str | None:
        """Whose turn its work takes: its API key's, or else its connection's."""
        peer = self.client
        return self.key_name or (f"{peer.host}:{peer.port}" if peer else None)

    @property
    def labels(self) -> dict[str, Any]:
        """The SDK arguments that tie a call to this request in queues, logs and traces."""
        return {"request_id": self.id, "trace": self.headers, "caller": self.caller}

    def fields(self) -> dict[str, Any]:
        fields = parse_json("the body", self.content)
        if type(fields) is not dict:
            raise refusal("the body", "a JSON object", fields)
        return fields

    @contextmanager
    def cancelled_on_disconnect(self) -> Iterator[None]:
        """Cancelled, a handler leaves its SDK call and so frees the engine. Starlette does this
        only for a stream that has begun."""
        handling = asyncio.current_task()
        assert handling is not None

        async def watch() -> None:
            while (await self.receive())["type"] != "http.disconnect":
                pass
            handling.cancel()

        watching = asyncio.create_task(watch())
        try:
            yield
        except asyncio.CancelledError:
            if watching.done():
                raise ClientDisconnect from None
            raise
        finally:
            watching.cancel()

    async def respond(self, response: Response, send: Send) -> None:
        response.headers.update({"x-request-id": self.id, "x-content-type-options": "nosniff"})
        await response(self.scope, self.receive, send)
