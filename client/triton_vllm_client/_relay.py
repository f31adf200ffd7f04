"""Replies of vLLM's own HTTP routes, carried over gRPC."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from triton_vllm_client._call import Call
from triton_vllm_protocol.errors import InternalError
from triton_vllm_protocol.events import HttpBody, HttpHead


class HttpReply:
    """A status, a content type, and the body as an async iterator of bytes."""

    __slots__ = ("_call", "content_type", "status")

    def __init__(self, call: Call, head: HttpHead) -> None:
        self._call = call
        self.status = head.status
        self.content_type = head.content_type

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        """All of the body that has arrived since the last read."""
        call = self._call
        while not call.events and not call.ended:
            await call.news()
        if not call.events:
            call.raise_if_failed()
            raise StopAsyncIteration
        data = b"".join([event.data for event in call.events if type(event) is HttpBody])
        call.events.clear()
        return data


@asynccontextmanager
async def open_reply(call: Call) -> AsyncIterator[HttpReply]:
    try:
        call.start()
        while not call.events and not call.ended:
            await call.news()
        if not call.events:
            call.raise_if_failed()
        if not call.events or not isinstance(head := call.events.popleft(), HttpHead):
            raise InternalError("the server's reply has no HTTP status")
        call.delivered = True
        yield HttpReply(call, head)
    finally:
        call.abort()
