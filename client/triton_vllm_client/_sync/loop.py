"""An event loop on a thread of its own, so that the caller's thread may run another or none."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Final, TypeVar

from triton_vllm_protocol.errors import RequestCancelledError

_T = TypeVar("_T")


class _LoopThread:
    """One serves every client, because gRPC's asyncio layer polls for all loops in one place."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop, self._pid = asyncio.new_event_loop(), os.getpid()
                run = self._loop.run_forever
                self._thread = threading.Thread(target=run, name="triton-vllm", daemon=True)
                self._thread.start()
        if self._pid != os.getpid():
            raise RuntimeError(
                "this process was forked after a SyncClient's first call, and gRPC does not "
                "survive that; start processes with the 'spawn' method"
            )
        if threading.current_thread() is self._thread:
            raise RuntimeError("a SyncClient cannot be called from a callback such as on_retry")
        return self._loop

    def post(self, callback: Callable[[], object]) -> None:
        if self._loop is not None and self.is_running:
            self._loop.call_soon_threadsafe(callback)

    @property
    def is_running(self) -> bool:
        return self._loop is not None and self._pid == os.getpid()


THREAD: Final = _LoopThread()


class Waiter:
    """Runs one client's calls on that loop, and waits for each."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[object]] = set()

    def run(self, call: Callable[[], Awaitable[_T]]) -> _T:
        """If the wait is interrupted, as by Ctrl-C, the call is cancelled and has ended."""
        loop, ended = THREAD.loop(), Future[asyncio.Task[_T]]()
        started: list[asyncio.Task[_T]] = []

        def start() -> None:
            started.append(self._start(call))
            started[0].add_done_callback(ended.set_result)

        loop.call_soon_threadsafe(start)  # with this thread's context, and so its trace
        try:
            task = ended.result()
        except BaseException:
            loop.call_soon_threadsafe(lambda: started[0].cancel())
            ended.result()
            raise
        if task.cancelled():
            raise RequestCancelledError("the client was closed")
        return task.result()

    def post(self, call: Callable[[], Awaitable[object]]) -> None:
        """Start a call without waiting, as the garbage collector must, which runs on any thread."""
        THREAD.post(lambda: self._start(call))

    def _start(self, call: Callable[[], Awaitable[_T]]) -> asyncio.Task[_T]:
        async def awaited() -> _T:
            return await call()

        self._tasks.add(task := asyncio.create_task(awaited()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def cancel_the_others(self) -> None:
        others = self._tasks - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
