"""Streams and HTTP replies that are read without `await`."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import Generic, Self, TypeVar

from triton_vllm_client._calls.relay import HttpReply
from triton_vllm_client._calls.stream import Stream
from triton_vllm_client._results import Chunk, Completion, Usage
from triton_vllm_client._sync.loop import Waiter

_T = TypeVar("_T")
_Wrapped = TypeVar("_Wrapped")


class SyncStream:
    """The chunks of one answer. The request is sent by `with`, or else by the first read.

    Leaving the `with` block or a `for` loop early aborts the request, and so does Ctrl-C.
    """

    def __init__(self, waiter: Waiter, stream: Stream) -> None:
        self._waiter = waiter
        self._stream = stream

    @property
    def usage(self) -> Usage:
        """The tokens of the prompt, and of the chunks read so far."""
        return self._stream.usage

    def completion(self) -> Completion:
        """The chunks read so far, joined."""
        return self._stream.completion()

    def close(self) -> None:
        """Abort the request, unless it has ended."""
        self._waiter.run(self._stream.aclose)

    def __enter__(self) -> Self:
        self._waiter.run(self._stream.__aenter__)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Chunk]:
        try:
            while (chunk := next(self, None)) is not None:
                yield chunk
        except GeneratorExit:
            self._waiter.post(self._stream.aclose)
            raise

    def __next__(self) -> Chunk:
        try:
            return _next(self._waiter, self._stream)
        except KeyboardInterrupt:
            self.close()
            raise


class SyncIterator(Generic[_T]):
    def __init__(self, waiter: Waiter, items: AsyncIterator[_T]) -> None:
        self._waiter = waiter
        self._items = items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _T:
        return _next(self._waiter, self._items)


class SyncHttpReply(SyncIterator[bytes]):
    """A status, a content type, and the body as an iterator of bytes."""

    def __init__(self, waiter: Waiter, reply: HttpReply) -> None:
        super().__init__(waiter, reply)
        self.status = reply.status
        self.content_type = reply.content_type


def entering(
    wrap: Callable[[Waiter, _T], _Wrapped],
) -> Callable[[Waiter, AbstractAsyncContextManager[_T]], AbstractContextManager[_Wrapped]]:
    """Turns an `async with` into a `with`, whose value `wrap` makes."""

    @contextmanager
    def entered(waiter: Waiter, opening: AbstractAsyncContextManager[_T]) -> Iterator[_Wrapped]:
        value = waiter.run(opening.__aenter__)
        try:
            yield wrap(waiter, value)
        finally:
            waiter.run(lambda: opening.__aexit__(None, None, None))

    return entered


def _next(waiter: Waiter, items: AsyncIterator[_T]) -> _T:
    if (item := waiter.run(lambda: anext(items, None))) is None:
        raise StopIteration
    return item
