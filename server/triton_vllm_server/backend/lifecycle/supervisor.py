"""Keeps an engine for one state of `model.json`: wakes it, lets it sleep, and replaces it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Final

from triton_vllm_protocol.backoff import backoff
from triton_vllm_protocol.errors import (
    FailedPreconditionError,
    Reason,
    TritonVLLMError,
    UnavailableError,
)
from triton_vllm_protocol.events import Accepted
from triton_vllm_protocol.requests import Request
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_server.backend.lifecycle import watchdog
from triton_vllm_server.backend.lifecycle.adapters import Adapters
from triton_vllm_server.backend.lifecycle.budget import Reservation
from triton_vllm_server.config.files import files_in
from triton_vllm_server.config.server_folder import ServerFolder
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.interface import (
    PROCESS_DIED,
    Adapter,
    EngineFactory,
    EngineFacts,
    EngineSpec,
    WatchedEngine,
    engine_stopped,
)
from triton_vllm_server.engine.stats import Stats

_log = logging.getLogger(__name__)

BACKOFF_SECONDS = 1.0
IDLE_AFTER = 1.0
"""A caller's pause between two requests does not make a model idle."""
_STEADY_SECONDS: Final = 60
"""An engine that served this long was not part of a crash loop."""
_FREE_RESTARTS: Final = 2
_LOADS_UNTIL_FAILED: Final = 3
_KILLED_LOADS_UNTIL_FAILED: Final = 6  # a kill says less of the model than an error does
_MEASURE_SECONDS: Final = 5


class Supervisor:
    facts: EngineFacts

    def __init__(
        self,
        spec: EngineSpec,
        factory: EngineFactory,
        server: ServerFolder,
        stats: Stats,
        end_job: Callable[[Job, TritonVLLMError], None],
    ) -> None:
        self.name, self.instances = spec.name, spec.placement.instances
        self.settings = settings = spec.settings
        self.adapters = Adapters(settings)
        self.memory = 0  # in bytes, that its engine holds
        self._spec, self._factory, self._server = spec, factory, server
        self._stats = stats
        self._end_job = end_job
        self._reservation = Reservation(server, spec.seat)
        self._engine: WatchedEngine | None = None
        self._is_open = False  # the engine takes new requests
        self._is_suspended = False
        self._trouble = ""
        self._failed_loads = 0  # in a row
        self._load_fault: TritonVLLMError | None = None  # kept until a load succeeds
        self._is_backing_off = False
        self._fingerprint = ""  # of the engine that serves, or is being replaced
        self._jobs: set[Job] = set()
        self._waiters: dict[asyncio.Future[None], float] = {}  # and since when each waits
        self._last_used = 0.0
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def is_serving(self) -> bool:
        return self._is_open and self._engine is not None and not self._engine.cause_of_death()

    @property
    def is_loading(self) -> bool:
        """A watchdog ends a load that makes no progress."""
        return self._engine is not None and not (self._is_open or self._is_backing_off)

    def trouble(self) -> str:
        """Why it is not healthy, or nothing. It knows of a death before the watchdog does."""
        if self._load_fault:
            return self._load_fault.message
        if self._is_open and self._engine and not self.settings.on_demand:
            return self._engine.cause_of_death() or ""
        return self._trouble

    def state(self) -> str:
        if self.trouble():
            return "failed" if self._load_fault else "recovering"
        return "serving" if self.is_serving else "waking" if self._is_wanted() else "sleeping"

    def fingerprints(self) -> dict[str, str]:
        """By adapter. While it sleeps, its files may change unseen."""
        if not (self._fingerprint and (self.is_serving or self.trouble())):
            return {}
        adapters = {each.name: self._fingerprint_with(each) for each in self.adapters.serving()}
        return {"": self._fingerprint, **adapters}

    def can_run(self, request: Request) -> bool:
        return self.is_serving and not self.adapters.is_on_its_way(request.adapter)

    def check_can_wait(self, job: Job) -> None:
        """Our SDK does its own waiting for a new engine, since it may have another replica."""
        if self._load_fault:
            if self._is_backing_off:
                raise self._load_fault.copy()
        elif job.carried and (trouble := self.trouble()):
            raise UnavailableError(f"the engine is being rebuilt: {trouble}", Reason.RECOVERING)

    async def describe(self) -> None:
        """Check the settings, and learn what the model is, without loading any weights."""
        await self._describe()

    def has_room(self) -> bool:
        return self._reservation.has_room()

    async def start(self, *, awake: bool) -> None:
        """After `describe`. Raises if the first engine fails."""
        if awake:
            await self._load()
        else:
            await self._retire()
            await self.adapters.refresh(None, self.facts)
            self._load_fault = _cannot_load(self.facts.fault) if self.facts.fault else None
        self._task = asyncio.create_task(self._supervise())

    async def wake(self, job: Job) -> None:
        """Wait until the engine serves or fails, or this supervisor has stopped."""
        self.check_can_wait(job)
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = job.arrived
        self._changed.set()
        try:
            await waiter
        finally:
            self._waiters.pop(waiter, None)

    async def run(self, job: Job, request: Request) -> None:
        """Only while it `can_run` it."""
        assert self._engine
        self._jobs.add(job)
        try:
            with self.adapters.use(request.adapter) as adapter:
                job.emit(Accepted(job.id, self._fingerprint_with(adapter)))
                await self._engine.run(job, request, adapter)
        finally:
            self._jobs.remove(job)
            self._last_used = time.monotonic()

    async def suspend(self) -> None:
        """Let the running requests finish, and free the engine. New ones wait."""
        self._is_suspended = True
        while self._engine:
            await asyncio.sleep(watchdog.TICK)

    def resume(self) -> None:
        self._is_suspended = False
        self._changed.set()

    def release_waiters(self, error: TritonVLLMError | None = None) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(error.copy()) if error else waiter.set_result(None)
        self._waiters.clear()

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._retire()
        self._reservation.close()
        self.adapters.close()

    async def _supervise(self) -> None:
        failures = 0
        while True:
            if self._engine is None:
                await self._until_wanted()
            began = time.monotonic()
            try:
                if self._engine is None:
                    await self._rebuild(after_failure=failures > 0)
                await self._serve()
            except Exception as error:
                failures = 1 if time.monotonic() - began > _STEADY_SECONDS else failures + 1
                await self._recover(error, failures)
            else:
                failures, self._fingerprint = 0, ""
                await self._retire()

    def _fingerprint_with(self, adapter: Adapter | None) -> str:
        return f"{self._fingerprint}+{adapter.fingerprint}" if adapter else self._fingerprint

    def _is_wanted(self) -> bool:
        if self._waiters or not self.settings.on_demand:
            return True
        # Only a load ends a failure, but an unasked one must not put another model to sleep.
        return self._load_fault is not None and self._reservation.is_free()

    async def _until_wanted(self) -> None:
        watching = asyncio.create_task(self.adapters.watch(None, self.facts))
        try:
            while self._is_suspended or not self._is_wanted():
                self._changed.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(BACKOFF_SECONDS if self._load_fault else None):
                        await self._changed.wait()
        finally:
            watching.cancel()

    async def _rebuild(self, *, after_failure: bool) -> None:
        if self.settings.on_demand:
            _log.info("it wakes")  # `llm-server` keeps vLLM's warnings back until the outcome
        await self._describe()
        await self._load()
        if after_failure:
            self._stats.engine_restarts += 1
            _log.warning("a new engine is serving")
        else:
            _log.info("it is awake")

    async def _describe(self) -> None:
        settings = replace(self.settings, least_lora_rank=self.adapters.highest_rank)
        spec = replace(self._spec, settings=settings)
        self._engine = engine = self._factory(spec, self._stats, self._server)
        hang = watchdog.until_load_hangs(engine, self.settings)
        self.facts = await watchdog.watched(engine, engine.describe(), hang)
        self._reservation.ask_for(self.facts.demand)

    async def _load(self) -> None:
        engine = self._engine
        assert engine

        async def load() -> None:
            self.facts = await engine.load(allotment)
            await self.adapters.load_all(engine, self.facts)

        # The place in line is the callers', so that a failed engine does not lose it for them.
        wanted_since = min(self._waiters.values(), default=time.monotonic())
        allotment = await self._reservation.take(wanted_since)
        await watchdog.watched(engine, load(), watchdog.until_load_hangs(engine, self.settings))
        self._reservation.loaded()
        self._is_open, self._trouble, self._last_used = True, "", time.monotonic()
        self._fingerprint, self._failed_loads, self._load_fault = self.facts.fingerprint, 0, None
        self.release_waiters()

    async def _serve(self) -> None:
        """Until it is time to sleep."""
        engine = self._engine
        assert engine
        chores = (self.adapters.watch(engine, self.facts), self._keep_measuring(engine))
        tasks = [asyncio.create_task(chore) for chore in chores]
        try:
            stall = watchdog.until_stalled(engine, self.settings)
            await watchdog.watched(engine, self._until_time_to_sleep(), stall)
        finally:
            for task in tasks:
                task.cancel()

    async def _until_time_to_sleep(self) -> None:
        while not (reason := self._reason_to_sleep()):
            await asyncio.sleep(2 * watchdog.TICK)
        self._is_open = False
        self._reservation.leaving()
        while self._jobs:
            await asyncio.sleep(watchdog.TICK)
        await self._reservation.until_it_may_free()
        _log.info("its engine stops, since %s", reason)

    def _reason_to_sleep(self) -> str:
        if self._is_suspended:
            return "its files have changed"
        unused = 0.0 if self._jobs else time.monotonic() - self._last_used
        timeout = self.settings.idle_timeout
        if self.settings.on_demand and timeout and unused >= timeout:
            return f"it was not used for {timeout:g} s"
        idle_since = self._last_used if unused > IDLE_AFTER else None
        if self._reservation.is_in_the_way(self.memory, idle_since):
            return "another model needs its memory"
        return ""

    async def _keep_measuring(self, engine: WatchedEngine) -> None:
        self.memory = self._reservation.need.size
        while not self.facts.demand.room.is_gpu:  # vLLM takes a GPU's share at once
            self.memory = await engine.memory()
            await asyncio.sleep(_MEASURE_SECONDS)

    async def _recover(self, error: Exception, failures: int) -> None:
        had_loaded = self._is_open or bool(self._jobs)
        cause = explain(error) if had_loaded else f"it could not be built: {explain(error)}"
        reason = (
            error.reason if isinstance(error, watchdog.EngineFailure) else Reason.ENGINE_STOPPED
        )
        for job in list(self._jobs):
            self._end_job(job, engine_stopped(cause, reason))
        if not had_loaded:
            self._note_failed_load(error)
        delay = 0.0
        if self._load_fault or failures > _FREE_RESTARTS:
            # Until it is known whether it can load at all, callers wait, so it is soon tried.
            beyond = max(failures - _FREE_RESTARTS, 0) if had_loaded or self._load_fault else 1
            delay = backoff(beyond + 1, BACKOFF_SECONDS)
            cause = f"{cause} ({failures} failures in a row; next try in {delay:g} s)"
        _log.error("the engine failed: %s", cause)
        # A model on demand has its callers wait, as for any other start.
        if delay or not self.settings.on_demand:
            self._trouble, self._is_backing_off = cause, True
            self.release_waiters(self._load_fault)
        await self._retire()
        await self._back_off(delay)
        self._is_backing_off = False
        if self.settings.on_demand:
            self._trouble = ""

    def _note_failed_load(self, error: Exception) -> None:
        self._failed_loads += 1
        if PROCESS_DIED in str(error):
            tries = _KILLED_LOADS_UNTIL_FAILED
        else:  # somebody waits for a model on demand, whose next request is another try
            tries = 1 if self.settings.on_demand else _LOADS_UNTIL_FAILED
        if self.settings.on_demand and isinstance(error, SettingsError):
            message = f"the model cannot wake: {error}"
            self._load_fault = FailedPreconditionError(message, Reason.LOAD_FAILED)
        elif self._failed_loads >= tries:
            self._load_fault = _cannot_load(explain(error))

    async def _back_off(self, seconds: float) -> None:
        """Weights that are mended end it early."""
        if not seconds:
            return
        look = partial(files_in, self.settings.locate(self.settings.engine_args["model"]))
        before, end = await asyncio.to_thread(look), time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0 and await asyncio.to_thread(look) == before:
            await asyncio.sleep(min(left, BACKOFF_SECONDS))

    async def _retire(self) -> None:
        self._is_open = False
        if self._engine:
            with contextlib.suppress(OSError):
                await self._engine.shut_down()
            self._stats.running, self._stats.waiting, self._stats.kv_cache_usage = 0, 0, 0.0
        self._engine, self.memory = None, 0
        self._reservation.release()


def _cannot_load(cause: str) -> UnavailableError:
    return UnavailableError(f"the model cannot load: {cause}", Reason.LOAD_FAILED)


def explain(error: Exception) -> str:
    if isinstance(error, TritonVLLMError):
        died = error.reason == Reason.ENGINE_STOPPED
        return f"{error.message}, perhaps out of memory" if died else error.message
    is_whole = isinstance(error, SettingsError | watchdog.EngineFailure)
    return str(error) if is_whole else f"{type(error).__name__}: {error}"
