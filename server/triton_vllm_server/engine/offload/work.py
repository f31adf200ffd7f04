"""Whose work the running code does, and where that work runs.

A small request's work runs at once, on the engine's loop. A heavy one's runs in threads apart from
the ordinary ones. Python then switches between them and the loop, as long as each call into C is
short.
"""

import asyncio
import contextlib
import contextvars
import gc
import sys
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from triton_vllm_protocol.budget import Budget, Claim
from triton_vllm_protocol.errors import RequestCancelledError
from triton_vllm_server.engine.offload.turns import ThreadTurns

_T = TypeVar("_T")

HEAVY_BYTES: Final = 64 << 10
"""A request above this size is heavy."""

_LIGHT_BYTES: Final = 4 << 10  # which take less time to tokenize than a thread takes to answer
_THREADS: Final = 8
# The engine's loop lets go of the GIL dozens of times for each token, and waits this long for it.
_SWITCH_SECONDS: Final = 0.0002
# A full collection stops every thread while it walks a large reply, so it is put off.
_YOUNG_COLLECTIONS_TO_A_FULL_ONE: Final = 10_000
_USUAL_SWITCH_SECONDS: Final = sys.getswitchinterval()
USUAL_THRESHOLDS: Final = (20_000, 10, 10)
"""A step makes thousands of objects that die in the next. Python's 700 would walk each thrice."""


@dataclass(slots=True, eq=False)
class _Work:
    caller: str
    is_heavy: bool
    runs_at_once: bool  # since it is light, or has a thread to itself
    is_wanted: bool = True
    claim: Claim | None = None


_current: Final = contextvars.ContextVar[_Work]("work")
_heavy: Final = set[_Work]()
_threads: Final = ThreadTurns(ThreadPoolExecutor(_THREADS, "heavy").submit, at_once=1)


@contextlib.contextmanager
def working_for(caller: str, size: int = 0) -> Iterator[None]:
    """Around all that is done for one request of this many bytes, in a task of its own."""
    _current.set(work := _Work(caller, size > HEAVY_BYTES, size <= _LIGHT_BYTES))
    if work.is_heavy:
        _heavy.add(work)
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.set_threshold(*USUAL_THRESHOLDS[:2], _YOUNG_COLLECTIONS_TO_A_FULL_ONE)
    try:
        yield
    finally:
        work.is_wanted = False
        rendered()
        _heavy.discard(work)
        if work.is_heavy and not _heavy:
            sys.setswitchinterval(_USUAL_SWITCH_SECONDS)
            gc.set_threshold(*USUAL_THRESHOLDS)


async def hold_until_rendered(budget: Budget, amount: int) -> None:
    """Wait for a part of the budget. A request may hold one at a time."""
    work = _current.get()
    work.claim = budget.claim(work.caller, amount)
    await asyncio.wrap_future(work.claim.granted)


def rendered() -> None:
    if (work := _current.get(None)) and work.claim:
        work.claim.release()
        work.claim = None


def is_heavy() -> bool:
    return (work := _current.get(None)) is not None and work.is_heavy


def stop_if_unwanted() -> None:
    """Between the pieces of a long function, since a thread cannot be cancelled."""
    if (work := _current.get(None)) and not work.is_wanted:
        raise RequestCancelledError("the request has ended")


async def in_thread(function: Callable[..., _T], *args: Any) -> _T:
    return await asyncio.wrap_future(_submit(_threads, function, *args))


async def with_own_loop(function: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
    """For a coroutine that works long without a pause. All that it hands on stays in its thread."""
    work = _current.get()
    work.runs_at_once = True
    try:
        return await in_thread(lambda: asyncio.run(function()))
    finally:
        work.runs_at_once = False


class RenderThreads:
    """Stands before a pool at which callers take turns. If `only`, no work may run elsewhere."""

    def __init__(self, submit_to_pool: Callable[..., object], size: int, *, only: bool) -> None:
        self._ordinary, self._only = ThreadTurns(submit_to_pool, at_once=size + 1), only

    async def run(self, function: Callable[..., _T], *args: Any) -> _T:
        if _current.get().runs_at_once and not self._only:
            return function(*args)
        return await asyncio.wrap_future(self.submit(function, *args))

    def submit(self, function: Callable[..., _T], *args: Any) -> Future[_T]:
        if self._only or (work := _current.get(None)) is None:
            return _submit(self._ordinary, function, *args)
        if not work.runs_at_once:
            return _submit(_threads if work.is_heavy else self._ordinary, function, *args)
        done = Future[_T]()
        done.set_result(function(*args))
        return done


def _submit(turns: ThreadTurns, function: Callable[..., _T], *args: Any) -> Future[_T]:
    work, context = _current.get(None), contextvars.copy_context()
    return turns.submit(work.caller if work else "", lambda: context.run(function, *args))
