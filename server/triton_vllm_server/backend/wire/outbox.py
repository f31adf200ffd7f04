"""The one way out to Triton. Producers append and never wait; one thread does all the sending.

Triton 2.51 can crash or deadlock when a gRPC cancel meets a response in flight. Sending each
FINAL flag as an empty message of its own, a moment after the last data, is half of the cure;
`triton.threads` is the other half.
"""

import contextlib
import itertools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from triton_vllm_protocol.errors import InternalError
from triton_vllm_protocol.wire.ports import Tensors

_log = logging.getLogger(__name__)

Response = Tensors | str
"""Tensors, or an error."""
_Order = Response | Callable[[], Tensors | None] | None
"""A function gives its tensors when their turn comes. None closes the request."""

_ROUND_SECONDS = 0.5
_LOOKS_PER_SECOND = 2048
"""Each look for a cancel is a call into Triton, so a round of very many takes longer."""


class Sender(Protocol):
    """The way back to one Triton request's client."""

    def send(self, response: Response | None, *, final: bool) -> None: ...

    def is_cancelled(self) -> bool: ...


@dataclass(slots=True)
class _Open:
    sender: Sender
    on_cancel: Callable[[], None] | None = None

    def cancel(self) -> None:
        callback, self.on_cancel = self.on_cancel, None
        if callback:
            callback()


class Outbox:
    def __init__(self, final_flag_delay: float) -> None:
        self.final_flag_delay = final_flag_delay
        self.errors_are_final = False
        # The only reference to each sender: one that outlives the model crashes the stub.
        self._open: dict[int, _Open] = {}
        self._counted: set[int] = set()
        self._keys = itertools.count()
        self._orders: queue.SimpleQueue[tuple[int, _Order] | None] = queue.SimpleQueue()
        self._finals: deque[tuple[float, int]] = deque()
        self._to_poll: deque[int] = deque()
        self._next_poll = 0.0
        self._thread = threading.Thread(target=self._run, name="outbox", daemon=True)
        self._thread.start()

    def open(self, sender: Sender, *, counted: bool) -> int:
        key = next(self._keys)
        self._open[key] = _Open(sender)
        if counted:
            self._counted.add(key)
        return key

    def on_cancel(self, key: int, callback: Callable[[], None]) -> None:
        """Call back once, on the outbox's thread, if the client cancels or disappears."""
        if entry := self._open.get(key):
            entry.on_cancel = callback

    def send(self, key: int, tensors: Tensors | Callable[[], Tensors | None]) -> None:
        self._orders.put((key, tensors))

    def close(self, key: int, error: str | None = None) -> None:
        if error:
            self._orders.put((key, error))
        self._orders.put((key, None))

    def backlog(self) -> int:
        return self._orders.qsize()

    def open_responses(self) -> int:
        return len(self._counted)

    def stop(self) -> None:
        """Send what is waiting, and close whatever is still open."""
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                item = self._orders.get(timeout=self._idle_seconds())
            except queue.Empty:
                pass
            else:
                if item is None:
                    break
                self._guarded(self._carry_out, *item)
                del item
            now = time.monotonic()
            while self._finals and self._finals[0][0] <= now:
                self._send_final(self._finals.popleft()[1])
            self._poll_for_cancels(now)
        time.sleep(self.final_flag_delay)
        for key in list(self._open):
            self._send_final(key)

    def _idle_seconds(self) -> float:
        if self._to_poll:
            return 0
        wake = min(self._next_poll, self._finals[0][0]) if self._finals else self._next_poll
        return max(wake - time.monotonic(), 0)

    def _guarded(self, step: Callable[..., None], key: int, *args: object) -> None:
        """A fault, such as a full /dev/shm, ends that request, which must not look whole."""
        if (entry := self._open.get(key)) is None:
            return
        try:
            step(key, entry, *args)
        except Exception as error:
            _log.error("a response could not be sent: %s", error)
            with contextlib.suppress(Exception):
                entry.cancel()
            self._send_final(key, str(InternalError(f"a response could not be sent: {error}")))

    def _carry_out(self, key: int, entry: _Open, order: _Order) -> None:
        if order is None:
            entry.on_cancel = None
            self._finals.append((time.monotonic() + self.final_flag_delay, key))
        elif isinstance(order, str) and self.errors_are_final:
            self._send_final(key, order)
        elif (response := order() if callable(order) else order) is not None:
            entry.sender.send(response, final=False)

    def _send_final(self, key: int, response: Response | None = None) -> None:
        entry = self._open.pop(key, None)
        try:
            if entry:
                entry.sender.send(response, final=True)
        except Exception as error:
            _log.error("a request could not be closed: %s", error)
        self._counted.discard(key)

    def _poll_for_cancels(self, now: float) -> None:
        """Look at one request, so that a long round never holds up the sending."""
        if self._to_poll:
            self._guarded(_look_for_cancel, self._to_poll.popleft())
        elif now >= self._next_poll:
            self._to_poll = deque(self._open.copy())  # other threads add to it
            self._next_poll = now + max(_ROUND_SECONDS, len(self._to_poll) / _LOOKS_PER_SECOND)


def _look_for_cancel(key: int, entry: _Open) -> None:
    if entry.on_cancel and entry.sender.is_cancelled():
        entry.cancel()
