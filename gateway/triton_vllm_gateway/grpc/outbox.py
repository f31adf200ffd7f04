"""The way back on one gRPC call. Producers append and never wait; the call's own task writes."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, Final

from triton_vllm_gateway.grpc.messages import Asker, write_response

MAX_UNREAD_BYTES: Final = 128 << 20
MAX_UNREAD_MESSAGES: Final = 1 << 16


class CallOutbox:
    def __init__(self) -> None:
        self._askers: dict[int, Asker] = {}
        self._on_cancel: dict[int, Callable[[], None]] = {}
        self._keys = itertools.count()
        self._orders: deque[tuple[int, Any, int]] = deque()  # a key, what to send, and its size
        self._unread_bytes = 0
        self._due, self._drained = asyncio.Event(), asyncio.Event()
        self._is_ending = self._is_cancelled = False

    def open(self, sender: Asker, *, counted: bool = True) -> int:
        self._askers[key := next(self._keys)] = sender
        return key

    def answered_by(self, key: int, model: str) -> None:
        self._askers[key] = self._askers[key]._replace(model=model)

    def on_cancel(self, key: int, callback: Callable[[], None]) -> None:
        if self._is_cancelled:
            return callback()
        self._on_cancel[key] = callback
        return None

    def send(self, key: int, tensors: Any) -> None:
        """Takes what `write_response` does, or a function that gives it when its turn comes."""
        size = 0
        if isinstance(tensors, dict):
            size = sum(
                len(each) for some in tensors.values() for each in some if type(each) is bytes
            )
        elif hasattr(tensors, "ByteSize"):
            size = tensors.ByteSize()
        self._orders.append((key, tensors, size))
        self._unread_bytes += size
        self._due.set()

    def close(self, key: int, error: str | None = None) -> None:
        self._on_cancel.pop(key, None)
        if error:
            self.send(key, error)
        self.send(key, None)

    def backlog(self) -> int:
        return len(self._orders)

    async def until_it_has_room(self) -> None:
        """So that a client that never reads cannot ask for ever more."""
        while self._unread_bytes > MAX_UNREAD_BYTES or len(self._orders) > MAX_UNREAD_MESSAGES:
            self._drained.clear()
            await self._drained.wait()

    def end_when_idle(self) -> None:
        self._is_ending = True
        self._due.set()

    def cancel(self) -> None:
        self._is_cancelled = True
        for callback in [*self._on_cancel.values()]:
            callback()

    async def messages(self) -> AsyncIterator[Any]:
        while self._askers or not self._is_ending:
            if not self._orders:
                self._drained.set()
                self._due.clear()
                await self._due.wait()
                continue
            key, order, size = self._orders.popleft()
            self._unread_bytes -= size
            if order is None:
                if (asker := self._askers.pop(key)).wants_final:
                    yield write_response(asker, final=True)
            elif (content := order() if callable(order) else order) is not None:
                yield write_response(self._askers[key], content)
