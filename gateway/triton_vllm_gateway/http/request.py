"""Starlette's request, with an id, a key, and an end when its caller leaves."""

import asyncio
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Final

from starlette.requests import ClientDisconnect, Request, empty_receive
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from triton_vllm_client import Caller
from triton_vllm_gateway.keys.accounts import UsageMeter
from triton_vllm_gateway.keys.store import ANONYMOUS
from triton_vllm_protocol.budget import Budget, Claim
from triton_vllm_protocol.sizes import MAX_JSON_ITEMS, check_json_items
from triton_vllm_protocol.values import parse_json, refusal

_REQUEST_ID: Final = re.compile(r"[ -~]{1,200}")


SMALL_BYTES: Final = 64 << 10
"""A body up to this size costs little more than its connection, and never waits for room."""


class ApiRequest(Request):
    content = b""  # the body, which is read before any handler runs
    key = ANONYMOUS
    background = False
    in_batch = False
    caller: Caller  # from `Api.start_metering`
    meter: UsageMeter | None = None  # likewise
    fingerprints: dict[str, str] | None = None  # its batch's
    _room: Claim | None = None

    def __init__(self, scope: Scope, buffers: Budget, receive: Receive = empty_receive) -> None:
        super().__init__(scope, receive)
        self._buffers = buffers

    async def make_room(self, size: int) -> None:
        """Wait until the gateway may hold this many bytes for it, in place of what it held."""
        if self._room and size <= self._room.amount:
            return self._room.shrink(size)
        if self._room:
            self._room.release()  # or two that both grow could wait for each other
        if size > SMALL_BYTES:
            self._room = self._buffers.claim(self.caller_name, size)
            await asyncio.wrap_future(self._room.granted)
        return None

    def end(self, *, failed: bool) -> None:
        if self._room:
            self._room.release()
        if self.meter:
            self.meter.close(failed=failed)

    @cached_property
    def id(self) -> str:
        offered = self.headers.get("x-request-id", "")
        return offered if _REQUEST_ID.fullmatch(offered) else secrets.token_hex(16)

    @cached_property
    def reply_headers(self) -> dict[str, str]:
        return {"x-request-id": self.id, "request-id": self.id, "x-content-type-options": "nosniff"}

    @property
    def peer(self) -> str:
        return f"{self.client.host}:{self.client.port}" if self.client else ANONYMOUS.name

    @property
    def caller_name(self) -> str:
        """Whose turn its work takes: its API key's, or else its connection's."""
        return self.peer if self.key is ANONYMOUS else self.key.name

    @property
    def labels(self) -> dict[str, Any]:
        """The SDK arguments that tie a call to this request in queues, usage, logs and traces."""
        turn = {"caller": self.caller, "background": self.background}
        return {"request_id": self.id, "trace": self.headers, **turn}

    async def fields(self, max_items: int = MAX_JSON_ITEMS) -> dict[str, Any]:
        def parse() -> Any:
            check_json_items("the body", self.content, max_items)
            return parse_json("the body", self.content)

        fields = await asyncio.to_thread(parse) if len(self.content) > SMALL_BYTES else parse()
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
        response.headers.update(self.reply_headers)
        await response(self.scope, self.receive, send)
