"""Replies of vLLM's own HTTP routes, carried over gRPC."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Self

from triton_vllm_client._calls.call import Call
from triton_vllm_client._request import ResumePoint
from triton_vllm_protocol.errors import InternalError, UnavailableError
from triton_vllm_protocol.events import Event, HttpBody, HttpHead


class Checkpoints:
    """The server's own record of a streamed reply, from which another server can go on."""

    def __init__(self) -> None:
        self.read = bytearray()

    def reset(self) -> None:
        self.read.clear()

    def resume_point(self, unread: Iterable[Event]) -> ResumePoint:
        record = b"".join([self.read, *(e.checkpoint for e in unread if type(e) is HttpBody)])
        return ResumePoint(len(record), resume=record or None)


class HttpReply:
    """A status, a content type, and the body as an async iterator of bytes."""

    __slots__ = ("_begun", "_call", "_checkpoints", "content_type", "status")

    def __init__(self, call: Call, checkpoints: Checkpoints, head: HttpHead) -> None:
        self._call = call
        self._checkpoints = checkpoints
        self._begun = False
        self.status = head.status
        self.content_type = head.content_type

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        """All of the body that has arrived since the last read."""
        call = self._call
        while call.events or not call.ended:
            if not call.events:
                await call.next_event()
            elif data := self._take_body():
                call.delivered = self._begun = True
                return data
        call.raise_if_failed()
        raise StopAsyncIteration

    def _take_body(self) -> bytes:
        events, pieces = self._call.events, []
        while events:
            if type(event := events.popleft()) is HttpBody:
                pieces.append(event.data)
                self._checkpoints.read += event.checkpoint
            # A second head starts the reply over, which must not show.
            elif type(event) is HttpHead and (self._begun or event.status != self.status):
                events.clear()
                self._call.abort()
                raise UnavailableError(
                    f"the reply broke off, and began again as HTTP {event.status}"
                )
        return b"".join(pieces)


@asynccontextmanager
async def open_reply(call: Call, checkpoints: Checkpoints) -> AsyncIterator[HttpReply]:
    try:
        call.start()
        while not call.events and not call.ended:
            await call.next_event()
        if not call.events:
            call.raise_if_failed()
        if not call.events or not isinstance(head := call.events.popleft(), HttpHead):
            raise InternalError("the server's reply has no HTTP status")
        yield HttpReply(call, checkpoints, head)
    finally:
        call.abort()
