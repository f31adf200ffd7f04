"""Starlette's request, with an id, a key, and an end when its caller leaves."""

import asyncio
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

from starlette.requests import ClientDisconnect, Request, empty_receive
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from triton_vllm_gateway.keyed_request import SMALL_BYTES, KeyedRequest
from triton_vllm_gateway.keys.store import ANONYMOUS
from triton_vllm_protocol.budget import Budget
from triton_vllm_protocol.sizes import MAX_JSON_ITEMS, check_json_items
from triton_vllm_protocol.values import parse_json, refusal

_REQUEST_ID: Final = re.compile(r"[ -~]{1,200}")


class ApiRequest(Request, KeyedRequest):
    def __init__(self, scope: Scope, buffers: Budget, receive: Receive = empty_receive) -> None:
        Request.__init__(self, scope, receive)
        offered = self.headers.get("x-request-id", "")
        id = offered if _REQUEST_ID.fullmatch(offered) else secrets.token_hex(16)
        peer = f"{self.client.host}:{self.client.port}" if self.client else ANONYMOUS.name
        KeyedRequest.__init__(self, buffers, id, peer, self.headers)
        self.reply_headers = {"x-request-id": id, "request-id": id}
        self.reply_headers["x-content-type-options"] = "nosniff"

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
