"""Replies of vLLM's own HTTP routes, carried over gRPC."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Final, Self

from triton_vllm_client._calls.call import Call
from triton_vllm_client._replicas.pool import Pool
from triton_vllm_client._request import PreparedRequest, ResumePoint
from triton_vllm_protocol.errors import InternalError, ResourceExhaustedError, UnavailableError
from triton_vllm_protocol.events import Event, HttpBody, HttpHead
from triton_vllm_protocol.http_errors import read_refusal

MAX_UNREAD_BYTES: Final = 16 << 20
MAX_UNREAD_SECONDS: Final = 10
MAX_CHECKPOINT_BYTES: Final = 128 << 20  # what a server takes by default
_PIECE_BYTES: Final = 256 << 10  # small, so that a slow reader is seen to read


class Checkpoints:
    """The server's own record of a streamed reply, from which another server can go on."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._read: bytearray | None = bytearray()  # None once no server would take it

    def add(self, checkpoint: bytes) -> None:
        if self._read is not None:
            self._read += checkpoint
            if len(self._read) > MAX_CHECKPOINT_BYTES:
                self._read = None

    def resume_point(self, unread: Iterable[Event]) -> ResumePoint:
        if self._read is None:
            return ResumePoint()
        record = b"".join([self._read, *(e.checkpoint for e in unread if type(e) is HttpBody)])
        return ResumePoint(len(record), resume=record or None)


class RelayCall(Call):
    """Drops a stream that piles up while nobody reads. The server limits a whole reply's size."""

    def __init__(self, pool: Pool, request: PreparedRequest) -> None:
        self.checkpoints = Checkpoints()
        super().__init__(pool, request, self.checkpoints)
        self._is_stream = False
        self._unread_bytes = 0
        self._was_read = False
        self._watch: asyncio.TimerHandle | None = None

    def receive(self, event: Event) -> None:
        super().receive(event)
        if type(event) is HttpHead:
            self._is_stream = event.content_type.startswith("text/event-stream")
        self._unread_bytes += _size(event)
        self._watch_reader()

    def take(self) -> Event:
        event = self.events.popleft()
        self._unread_bytes -= _size(event)
        self._was_read = True
        return event

    def _watch_reader(self) -> None:
        if self._unread_bytes > MAX_UNREAD_BYTES and self._is_stream and self._watch is None:
            self._was_read = False
            self._watch = self._pool.loop.call_later(MAX_UNREAD_SECONDS, self._check_reader)

    def _check_reader(self) -> None:
        self._watch = None
        self._unread_bytes = sum(map(_size, self.events))  # a retry may have emptied them
        if self._was_read or self._unread_bytes <= MAX_UNREAD_BYTES:
            return self._watch_reader()
        self.checkpoints.reset()
        limit = f"{MAX_UNREAD_SECONDS} s, with over {MAX_UNREAD_BYTES >> 20} MiB waiting"
        return self.drop(ResourceExhaustedError(f"the stream was dropped: nobody read for {limit}"))


def _size(event: Event) -> int:
    return len(event.data) + len(event.checkpoint) if type(event) is HttpBody else 0


class HttpReply:
    """A status, a content type, and the body as an async iterator of bytes."""

    __slots__ = ("_begun", "_call", "content_type", "status")

    def __init__(self, call: RelayCall, head: HttpHead) -> None:
        self._call = call
        self._begun = False
        self.status = head.status
        self.content_type = head.content_type

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        """The next part of the body: what has arrived, up to about 256 KiB."""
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
        size = 0
        while events and size < _PIECE_BYTES:
            if type(event := self._call.take()) is HttpBody:
                pieces.append(event.data)
                size += len(event.data)
                self._call.checkpoints.add(event.checkpoint)
            # A second head starts the reply over, which must not show.
            elif type(event) is HttpHead and (self._begun or event.status != self.status):
                events.clear()
                self._call.abort()
                raise UnavailableError(
                    f"the reply broke off, and began again as HTTP {event.status}"
                )
        return b"".join(pieces)


def whole_reply(events: Iterable[Event]) -> bytes:
    """The body of a reply that is no stream. A refusal is raised."""
    head, *rest = events
    body = b"".join(event.data for event in rest if isinstance(event, HttpBody))
    if isinstance(head, HttpHead) and head.status >= 400:
        raise read_refusal(body)
    return body


@asynccontextmanager
async def open_reply(call: RelayCall) -> AsyncIterator[HttpReply]:
    try:
        call.start()
        while not call.events and not call.ended:
            await call.next_event()
        if not call.events:
            call.raise_if_failed()
        if not call.events or not isinstance(head := call.events.popleft(), HttpHead):
            raise InternalError("the server's reply has no HTTP status")
        yield HttpReply(call, head)
    finally:
        call.abort()
