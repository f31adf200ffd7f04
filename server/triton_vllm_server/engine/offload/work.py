"""Whose work the running code does, and where that work runs once it proves to be heavy.

A heavy request's functions run in threads apart from the ordinary ones. Its coroutines, such as
vLLM's HTTP handlers, which check a body and build a reply without a pause, run on a side loop.
Python then switches between them and the engine's loop, as long as each call into C is short.
"""

import asyncio
import contextlib
import contextvars
import functools
import gc
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Final, TypeVar

from triton_vllm_protocol.budget import Budget, Claim
from triton_vllm_protocol.errors import RequestCancelledError
from triton_vllm_server.engine.offload.turns import ThreadTurns

_T = TypeVar("_T")

HEAVY_BYTES: Final = 64 << 10
"""A prompt or a body above this size is heavy."""

_THREADS: Final = 8  # for functions, and as many for side loops
# The engine's loop lets go of the GIL dozens of times for each token, and waits this long for it.
_SWITCH_SECONDS: Final = 0.0002
# A full collection stops every thread while it walks a large reply, so it is put off.
_YOUNG_COLLECTIONS_TO_A_FULL_ONE: Final = 10_000
_ABANDONED_BYTES_TO_A_COLLECTION: Final = 64 << 20
_USUAL_SWITCH_SECONDS: Final = sys.getswitchinterval()
USUAL_THRESHOLDS: Final = (20_000, 10, 10)
"""A step makes thousands of objects that die in the next. Python's 700 would walk each thrice."""


@dataclass(slots=True, eq=False)
class _Work:
    caller: str
    loop: asyncio.AbstractEventLoop  # the engine's
    is_heavy: bool = False
    is_wanted: bool = True
    claim: Claim | None = None


_current: Final = contextvars.ContextVar[_Work]("work")
_heavy: Final = set[_Work]()
_abandoned_bytes = 0
_threads: Final = ThreadTurns(ThreadPoolExecutor(_THREADS, "heavy").submit, at_once=1)


@contextlib.contextmanager
def working_for(caller: str, size: int = 0) -> Iterator[None]:
    """Around all that is done for one request of this many bytes, in a task of its own."""
    _current.set(work := _Work(caller, asyncio.get_running_loop()))
    try:
        yield
    except asyncio.CancelledError:
        _abandon(size)
        raise
    finally:
        work.is_wanted = False
        rendered()
        _heavy.discard(work)
        if work.is_heavy and not _heavy:
            sys.setswitchinterval(_USUAL_SWITCH_SECONDS)
            gc.set_threshold(*USUAL_THRESHOLDS)


def _abandon(size: int) -> None:
    """vLLM's handlers leave a cancelled request in cycles, and the collector counts no bytes."""
    global _abandoned_bytes
    if (_abandoned_bytes := _abandoned_bytes + size) > _ABANDONED_BYTES_TO_A_COLLECTION:
        _abandoned_bytes = 0
        asyncio.get_running_loop().call_soon(gc.collect)


async def hold_until_rendered(budget: Budget, amount: int) -> None:
    """Wait for a part of the budget. A request may hold one at a time."""
    work = _current.get()
    work.claim = budget.claim(work.caller, amount)
    await asyncio.wrap_future(work.claim.granted)


def rendered() -> None:
    if (work := _current.get(None)) and work.claim:
        work.claim.release()
        work.claim = None


def mark_heavy() -> None:
    work = _current.get()
    work.is_heavy = True
    _heavy.add(work)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(*USUAL_THRESHOLDS[:2], _YOUNG_COLLECTIONS_TO_A_FULL_ONE)


def is_heavy() -> bool:
    return (work := _current.get(None)) is not None and work.is_heavy


def stop_if_unwanted() -> None:
    """Between the pieces of a long function, since a thread cannot be cancelled."""
    if (work := _current.get(None)) and not work.is_wanted:
        raise RequestCancelledError("the request has ended")


async def in_thread(function: Callable[..., _T], *args: Any) -> _T:
    return await asyncio.wrap_future(_submit(_threads, function, *args))


def share(executor: Executor, threads: int, *, is_thread_safe: bool) -> None:
    """Make callers take turns at a library's executor, and keep heavy work out of it."""
    ordinary = ThreadTurns(executor.submit, at_once=threads + 1)

    def submit(function: Callable[..., _T], *args: Any) -> Future[_T]:
        return _submit(_threads if is_heavy() and is_thread_safe else ordinary, function, *args)

    executor.submit = submit  # type: ignore[method-assign, assignment]


def _submit(turns: ThreadTurns, function: Callable[..., _T], *args: Any) -> Future[_T]:
    work, context = _current.get(None), contextvars.copy_context()
    return turns.submit(work.caller if work else "", lambda: context.run(function, *args))


async def aside(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Await it, on its caller's side loop if the work is heavy. It has ended when this has."""
    work = _current.get()
    if not work.is_heavy:
        return await coroutine
    side = _side_loop(hash(work.caller) % _THREADS)
    started: list[asyncio.Task[_T]] = []
    ended = asyncio.Event()

    def start() -> None:
        started.append(task := side.create_task(coroutine))
        task.add_done_callback(lambda _: work.loop.call_soon_threadsafe(ended.set))

    side.call_soon_threadsafe(start)
    try:
        await ended.wait()
    except asyncio.CancelledError:
        work.is_wanted = False
        side.call_soon_threadsafe(lambda: started[0].cancel())
        await ended.wait()
        raise
    return started[0].result()


@functools.cache
def _side_loop(number: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"side loop {number}", daemon=True).start()
    return loop


def from_any_thread(callback: Callable[[_T], None]) -> Callable[[_T], None]:
    engine = _current.get().loop

    def call_on_the_engines_loop(value: _T) -> None:
        engine.call_soon_threadsafe(callback, value)

    return call_on_the_engines_loop


def from_the_engine(outputs: AsyncGenerator[_T, None]) -> AsyncGenerator[_T, None]:
    """A generator that must run on the engine's loop, fit to be read on the present one."""
    engine = _current.get().loop
    return outputs if asyncio.get_running_loop() is engine else _relayed(engine, outputs)


async def _relayed(
    engine: asyncio.AbstractEventLoop, outputs: AsyncGenerator[_T, None]
) -> AsyncGenerator[_T, None]:
    here, arrived = asyncio.get_running_loop(), asyncio.Queue[_T | None]()

    def pass_on(output: _T | None) -> None:
        here.call_soon_threadsafe(arrived.put_nowait, output)

    async def read() -> None:
        async with contextlib.aclosing(outputs):
            async for output in outputs:
                pass_on(output)

    reading = asyncio.run_coroutine_threadsafe(read(), engine)
    reading.add_done_callback(lambda _: pass_on(None))
    try:
        while (output := await arrived.get()) is not None:
            yield output
        reading.result()
    finally:
        reading.cancel()
