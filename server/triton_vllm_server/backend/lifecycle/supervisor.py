"""Keeps an engine serving: notices death or a stall, and builds the next one."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_server.backend.lifecycle.adapters import Adapters
from triton_vllm_server.engine.interface import Engine, EngineFacts, engine_stopped
from triton_vllm_server.engine.stats import Stats

_log = logging.getLogger(__name__)

_TICK = 0.25
_STEADY_SECONDS = 60
"""An engine that served this long was not part of a crash loop."""
_FREE_RESTARTS = 2
_MAX_BACKOFF = 60


class Supervisor:
    facts: EngineFacts

    def __init__(
        self,
        build: Callable[[], Engine],
        adapters: Adapters,
        stats: Stats,
        stall_timeout: float,
        on_failure: Callable[[TritonVLLMError], None],
    ) -> None:
        self.engine: Engine | None = None  # only while it serves
        self._trouble = "the engine is starting"
        self._build = build
        self._adapters = adapters
        self._stats = stats
        self._stall_timeout = stall_timeout
        self._on_failure = on_failure
        # One lasting thread: the kernel ends an engine's processes when the thread that
        # started them ends (see `tether`).
        self._builder = ThreadPoolExecutor(1, "engine-builder")
        self._newest: Engine | None = None
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """The first engine's failure is the load's failure."""
        engine = await self._bring_up()
        self._task = asyncio.create_task(self._supervise(engine))

    def trouble(self) -> str:
        """Why no engine serves, or nothing. It knows of a death before the watch does."""
        return (self.engine.cause_of_death() or "") if self.engine else self._trouble

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._withdraw("the model is being unloaded")
        await asyncio.get_running_loop().run_in_executor(self._builder, self._retire_newest)
        self._builder.shutdown()

    async def _supervise(self, engine: Engine) -> None:
        failures = 0
        while True:
            began = time.monotonic()
            cause = await self._serve(engine)
            self._withdraw(cause)
            self._on_failure(engine_stopped(cause))
            failures = 1 if time.monotonic() - began > _STEADY_SECONDS else failures + 1
            del engine  # so that its memory is free before the next is built
            engine, failures = await self._rebuild(cause, failures)
            self._stats.engine_restarts += 1
            _log.warning("a new engine is serving")

    async def _serve(self, engine: Engine) -> str:
        watching_adapters = asyncio.create_task(self._adapters.watch(engine))
        try:
            return await self._wait_for_failure(engine)
        finally:
            watching_adapters.cancel()

    async def _rebuild(self, cause: str, failures: int) -> tuple[Engine, int]:
        loop = asyncio.get_running_loop()
        while True:
            delay = 0
            if failures > _FREE_RESTARTS:
                delay = min(2 ** (failures - _FREE_RESTARTS), _MAX_BACKOFF)
                cause = f"{cause} ({failures} failures in a row; next try in {delay} s)"
            self._trouble = cause
            _log.error("the engine failed: %s", cause)
            await loop.run_in_executor(self._builder, self._retire_newest)
            await asyncio.sleep(delay)
            try:
                return await self._bring_up(), failures
            except Exception as error:
                cause = f"it could not be built: {error}"
                failures += 1

    async def _bring_up(self) -> Engine:
        engine = await asyncio.get_running_loop().run_in_executor(self._builder, self._build_next)
        # Calls into an engine that dies are never answered, so the watch is on from the start.
        preparing = asyncio.create_task(self._prepare(engine))
        failure = asyncio.create_task(self._wait_for_failure(engine))
        try:
            await asyncio.wait([preparing, failure], return_when=asyncio.FIRST_COMPLETED)
            if not preparing.done():
                raise RuntimeError(failure.result())
            preparing.result()
        finally:
            preparing.cancel()
            failure.cancel()
        self.engine, self.facts = engine, engine.facts
        self._stats.healthy = True
        return engine

    async def _prepare(self, engine: Engine) -> None:
        await engine.start()
        await self._adapters.load_all(engine)

    async def _wait_for_failure(self, engine: Engine) -> str:
        """Progress is a step or, with no work waiting, an answered ping."""
        steps = self._stats.steps
        ticks_without_progress = 0  # not seconds: a stub that was itself paused saw no stall
        ping: asyncio.Task[None] | None = None
        try:
            while ticks_without_progress * _TICK < self._stall_timeout:
                await asyncio.sleep(_TICK)
                if cause := engine.cause_of_death():
                    return cause
                ticks_without_progress += 1
                if self._stats.steps != steps:
                    steps, ticks_without_progress = self._stats.steps, 0
                elif ping and ping.done():
                    if not ping.exception() and not engine.has_work():
                        ticks_without_progress = 0
                    ping = None
                elif ping is None and not engine.has_work():
                    ping = asyncio.create_task(engine.ping())
        finally:
            if ping:
                ping.cancel()
        return f"it made no progress for {self._stall_timeout:g} s (stall_timeout)"

    def _withdraw(self, trouble: str) -> None:
        self.engine, self._trouble = None, trouble
        stats = self._stats
        stats.healthy, stats.running, stats.waiting, stats.kv_cache_usage = False, 0, 0, 0.0

    def _build_next(self) -> Engine:
        self._newest = self._build()
        return self._newest

    def _retire_newest(self) -> None:
        engine, self._newest = self._newest, None
        try:
            if engine:
                engine.shut_down()
        except Exception:
            _log.exception("the old engine did not shut down cleanly")
