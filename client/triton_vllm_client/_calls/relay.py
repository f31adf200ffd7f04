"""An HTTP request's reply, which its codec writes from a call's events."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from typing import Final, Self

from triton_vllm_client._calls.call import Call
from triton_vllm_protocol.answers import reply_size
from triton_vllm_protocol.dialects.codec import JSON, Codec
from triton_vllm_protocol.errors import InvalidArgumentError, ResourceExhaustedError
from triton_vllm_protocol.events import Delta, Output

MAX_UNREAD_BYTES: Final = 16 << 20
MAX_UNREAD_SECONDS: Final = 10
_PIECE_BYTES: Final = 64 << 10  # a larger one is written in a thread


class Reply:
    """The bytes of one call, by `whole` or else by `pieces`. Leaving either aborts the call."""

    def __init__(self, codec: Codec, call: Call) -> None:
        self.codec, self._call = codec, call
        self.before_end: Callable[[], Awaitable[None]] | None = None
        """Awaited once the codec has the whole answer, and before its last bytes are written."""
        self.write_now: Callable[[Callable[[Output], bytes], Output], bool] | None = None
        """Is offered each delta as it arrives, and its encoder. One that it takes wakes no task."""
        self._was_read = False
        self._watch: asyncio.TimerHandle | None = None

    async def whole(self) -> bytes:
        answer = await self._call.run()
        is_large = self._call.size > _PIECE_BYTES
        write = partial(self.codec.whole, answer)
        body = await asyncio.to_thread(write) if is_large else write()
        if self.before_end is None:
            return body
        await self.before_end()
        return self.codec.whole(answer)

    async def pieces(self) -> AsyncGenerator[bytes, None]:
        call = self._call
        try:
            call.start()
            self._check_reader()
            while call.events or not call.ended:
                if not call.events:
                    call.shortcut = self._take_now if self.write_now and call.delivered else None
                    await call.next_event()
                    call.shortcut = None
                elif piece := await self._next_piece():
                    yield piece
        finally:
            call.abort()
            if self._watch:
                self._watch.cancel()
        call.raise_if_failed()
        if self.before_end:
            await self.before_end()
        yield self.codec.end()

    def _take_now(self, event: Output) -> bool:
        assert self.write_now
        is_small = type(event) is Delta and not event.logprobs
        return is_small and self.write_now(self.codec.take, event)

    async def _next_piece(self) -> bytes:
        events, size, waiting = [], 0, self._call.events
        self._call.delivered = self._was_read = True
        while waiting and size <= _PIECE_BYTES:
            events.append(waiting.popleft())
            size += reply_size(events[-1])

        def write() -> bytes:
            return b"".join(map(self.codec.take, events))

        return await asyncio.to_thread(write) if size > _PIECE_BYTES else write()

    def _check_reader(self) -> None:
        """Drops a stream that piles up while nobody reads."""
        call, was_read, self._was_read = self._call, self._was_read, False
        if not was_read and sum(map(reply_size, call.events)) > MAX_UNREAD_BYTES:
            limit = f"{MAX_UNREAD_SECONDS} s, with over {MAX_UNREAD_BYTES >> 20} MiB waiting"
            call.drop(ResourceExhaustedError(f"the stream was dropped: nobody read for {limit}"))
        else:
            loop = asyncio.get_running_loop()
            self._watch = loop.call_later(MAX_UNREAD_SECONDS, self._check_reader)


class HttpReply:
    """A status, a content type, and the body as an async iterator of bytes."""

    __slots__ = ("_first", "_rest", "content_type", "status")

    def __init__(
        self, status: int, content_type: str, first: bytes, rest: AsyncIterator[bytes] | None = None
    ) -> None:
        self.status, self.content_type = status, content_type
        self._first, self._rest = [first], rest

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._first:
            return self._first.pop()
        if self._rest is None:
            raise StopAsyncIteration
        return await anext(self._rest)


@asynccontextmanager
async def open_reply(kind: type[Codec], begin: Callable[[], Reply]) -> AsyncIterator[HttpReply]:
    """A request that is wrong gets its API's reply with the status 400. Other errors are raised."""
    async with AsyncExitStack() as stack:
        try:
            if (codec := (reply := begin()).codec).streams:
                pieces = await stack.enter_async_context(aclosing(reply.pieces()))
                opened = HttpReply(200, codec.stream_type, await anext(pieces), pieces)
            else:
                opened = HttpReply(200, codec.whole_type, await reply.whole())
        except InvalidArgumentError as error:
            opened = HttpReply(400, JSON, kind.errors.body(error))
        yield opened
