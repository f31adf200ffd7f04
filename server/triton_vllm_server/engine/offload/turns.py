"""Callers take turns at the event loop and at threads, so that none waits behind another's list."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Final, TypeVar

_T = TypeVar("_T")

STEPS_A_ROUND: Final = 4


class LoopTurns:
    """Lets a few of each caller's tasks pass in each round of the loop, in the order they came."""

    def __init__(self) -> None:
        self._passed = Counter[str]()  # in this round
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    async def take(self, caller: str) -> None:
        loop = asyncio.get_running_loop()
        if not self._passed:
            loop.call_soon(self._next_round)
        if self._passed[caller] < STEPS_A_ROUND:
            self._passed[caller] += 1
        else:
            turn = loop.create_future()
            self._waiting.setdefault(caller, deque()).append(turn)
            await turn

    def _next_round(self) -> None:
        self._passed.clear()
        for caller, waiting in list(self._waiting.items()):
            while waiting and self._passed[caller] < STEPS_A_ROUND:
                if not (turn := waiting.popleft()).cancelled():
                    turn.set_result(None)
                    self._passed[caller] += 1
            if not waiting:
                del self._waiting[caller]
        if self._passed:
            asyncio.get_running_loop().call_soon(self._next_round)


class ThreadTurns:
    """Hands a pool only `at_once` of a caller's calls at a time. Safe from any thread."""

    def __init__(self, submit_to_pool: Callable[..., object], at_once: int) -> None:
        self._submit_to_pool = submit_to_pool
        self._at_once = at_once
        self._lock = threading.Lock()
        self._open = Counter[str]()
        self._waiting: dict[str, deque[tuple[Future[Any], Callable[[], Any]]]] = {}

    def submit(self, caller: str, call: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        with self._lock:
            self._open[caller] += 1
            self._waiting.setdefault(caller, deque()).append((future, call))
            if self._open[caller] <= self._at_once:
                self._submit_to_pool(self._run_next, caller)
        return future

    def _run_next(self, caller: str) -> None:
        future, call = self._waiting[caller].popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
        with self._lock:
            self._open[caller] -= 1
            if self._open[caller] >= self._at_once:
                self._submit_to_pool(self._run_next, caller)
            elif not self._open[caller]:
                del self._open[caller], self._waiting[caller]
