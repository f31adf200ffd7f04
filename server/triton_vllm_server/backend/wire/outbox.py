"""The one way out to Triton. Producers append and never wait; one thread does all the sending.

Triton 2.51 can crash or deadlock when a gRPC cancel meets a response in flight. Sending each
FINAL flag as an empty message of its own, a moment after the last data, is half of the cure;
`triton.threads` is the other half.
"""

import itertools
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from triton_vllm_protocol.errors import InternalError

_log = logging.getLogger(__name__)

Tensors = dict[str, list[Any]]
Response = Tensors | str
"""Tensors, or an error."""
_Order = Response | Callable[[], Tensors | None] | None
"""A function gives its tensors when their turn comes. None closes the request."""

_POLL_SECONDS = 0.4
_POLL_OLDEST = 256
_POLL_OTHERS = 64
"""Each look at a request is a call into Triton. The oldest are the ones that hold the engine;
the others take turns, and one cancel brings a look at all, since it ends a whole stream."""


class Sender(Protocol):
    """The way back to one Triton request's client."""

    def send(self, response: Response | None, *, final: bool) -> None: ...

    def is_cancelled(self) -> bool: ...


@dataclass(slots=True)
class _Open:
    sender: Sender
    opened: float
    on_cancel: Callable[[], None] | None = None


class Outbox:
    def __init__(self, final_flag_delay: float, *, errors_are_final: bool) -> None:
        self._delay = final_flag_delay
        self._errors_are_final = errors_are_final
        # The only reference to each sender: one that outlives the model crashes the stub.
        self._open: dict[int, _Open] = {}
        self._counted: set[int] = set()
        self._keys = itertools.count()
        self._orders: queue.SimpleQueue[tuple[int, _Order] | None] = queue.SimpleQueue()
        self._finals: deque[tuple[float, int]] = deque()
        self._to_poll: deque[int] = deque()
        self._next_poll = 0.0
        self._poll_turn = 0
        self._poll_all = False
        self._thread = threading.Thread(target=self._run, name="outbox", daemon=True)
        self._thread.start()

    def open(self, sender: Sender, *, counted: bool) -> int:
        key = next(self._keys)
        self._open[key] = _Open(sender, time.monotonic())
        if counted:
            self._counted.add(key)
        return key

    def on_cancel(self, key: int, callback: Callable[[], None]) -> None:
        """Call back once, on the outbox's thread, if the client cancels or disappears."""
        self._open[key].on_cancel = callback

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
                self._carry_out(*item)
                del item
            now = time.monotonic()
            while self._finals and self._finals[0][0] <= now:
                self._send_final(self._finals.popleft()[1])
            self._poll_for_cancels(now)
        time.sleep(self._delay)
        for key in list(self._open):
            self._send_final(key)

    def _idle_seconds(self) -> float:
        if self._to_poll:
            return 0
        wake = min(self._next_poll, self._finals[0][0]) if self._finals else self._next_poll
        return max(wake - time.monotonic(), 0)

    def _carry_out(self, key: int, order: _Order) -> None:
        entry = self._open.get(key)
        if entry is None:
            return
        if order is None:
            entry.on_cancel = None
            self._finals.append((time.monotonic() + self._delay, key))
            return
        try:
            if isinstance(order, str) and self._errors_are_final:
                self._send_final(key, order)
            elif (response := order() if callable(order) else order) is not None:
                entry.sender.send(response, final=False)
        except Exception as error:  # such as a full /dev/shm; the stream must not look whole
            _log.error("a response could not be sent: %s", error)
            self._give_up(key, str(InternalError(f"a response could not be sent: {error}")))

    def _give_up(self, key: int, error: str) -> None:
        entry = self._open[key]
        if entry.on_cancel:
            entry.on_cancel()
        self._send_final(key, error)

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
        if not self._to_poll:
            if now >= self._next_poll:
                self._plan_round(now)
            return
        entry = self._open.get(self._to_poll.popleft())
        if entry and entry.on_cancel and entry.sender.is_cancelled():
            callback, entry.on_cancel = entry.on_cancel, None
            callback()
            if not self._poll_all:
                self._poll_all = True
                self._to_poll = deque(self._watched(now))

    def _plan_round(self, now: float) -> None:
        self._next_poll = now + _POLL_SECONDS
        self._poll_all = False
        keys = self._watched(now - _POLL_SECONDS)
        others = keys[_POLL_OLDEST:]
        self._poll_turn += _POLL_OTHERS
        if self._poll_turn >= len(others):
            self._poll_turn = 0
        turn = others[self._poll_turn : self._poll_turn + _POLL_OTHERS]
        self._to_poll = deque(keys[:_POLL_OLDEST] + turn)

    def _watched(self, opened_by: float) -> list[int]:
        entries = self._open.copy().items()  # other threads add to it
        return [key for key, entry in entries if entry.on_cancel and entry.opened <= opened_by]
