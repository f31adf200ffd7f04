"""One HTTP request and its reply, straight on ASGI so that a streamed piece costs one call."""

import asyncio
import re
import secrets
from collections.abc import Mapping
from typing import Any, Final

import msgspec
from starlette.types import Receive, Scope, Send

from triton_vllm_gateway.errors import HttpRefusal
from triton_vllm_protocol.values import parse_json, refusal

JSON: Final = "application/json"
BODY_PAUSE_SECONDS: Final = 60

_REQUEST_ID: Final = re.compile(r"[ -~]{1,200}")
_TRACEPARENT: Final = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACESTATE: Final = re.compile(r"[ -~]{1,512}")
_UNBUFFERED: Final = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class CallerLeft(Exception):
    pass


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        offered_id = self.headers.get("x-request-id", "")
        self.request_id = offered_id if _REQUEST_ID.fullmatch(offered_id) else secrets.token_hex(16)
        self.body = b""
        self.started = self.ended = False
        self._receive = receive
        self._send = send

    @property
    def labels(self) -> dict[str, Any]:
        """The SDK arguments that tie a call to this request in logs and traces."""
        trace = None
        if _TRACEPARENT.fullmatch(parent := self.headers.get("traceparent", "")):
            trace = {"traceparent": parent}
            if _TRACESTATE.fullmatch(state := self.headers.get("tracestate", "")):
                trace["tracestate"] = state
        return {"request_id": self.request_id, "trace": trace}

    async def read_body(self, limit: int) -> None:
        if int(self.headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        body = bytearray()
        more = True
        while more:
            try:
                async with asyncio.timeout(BODY_PAUSE_SECONDS):
                    message = await self._receive()
            except TimeoutError:
                reason = f"no more of the body came for {BODY_PAUSE_SECONDS} seconds"
                raise HttpRefusal(408, reason, {"connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise CallerLeft
            body += message.get("body", b"")
            if len(body) > limit:
                raise _too_large(limit)
            more = message.get("more_body", False)
        self.body = bytes(body)

    def json(self) -> dict[str, Any]:
        """The body's fields, without those that are null."""
        return {name: value for name, value in self.json_with_nulls().items() if value is not None}

    def json_with_nulls(self) -> dict[str, Any]:
        fields = parse_json("the body", self.body)
        if type(fields) is not dict:
            raise refusal("the body", "a JSON object", fields)
        return fields

    async def until_disconnected(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def reply_json(self, value: object, status: int = 200) -> None:
        await self.reply(status, msgspec.json.encode(value))

    async def reply(
        self,
        status: int,
        body: bytes,
        content_type: str = JSON,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        await self._start(
            status, content_type, {"content-length": str(len(body)), **(headers or {})}
        )
        await self.end(body)

    async def start_stream(self, content_type: str) -> None:
        await self._start(200, content_type, _UNBUFFERED)

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes = b"") -> None:
        self.ended = True
        await self._send({"type": "http.response.body", "body": data})

    async def _start(self, status: int, content_type: str, extra: Mapping[str, str]) -> None:
        self.started = True
        headers = {
            "content-type": content_type,
            "x-content-type-options": "nosniff",
            "x-request-id": self.request_id,
            **extra,
        }
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})


def _too_large(limit: int) -> HttpRefusal:
    return HttpRefusal(413, f"the body is larger than {limit} bytes (--max-body-bytes)")
