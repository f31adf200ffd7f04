"""Admits requests, runs each as a task, and ends each exactly once. Lives on the event loop."""

import asyncio
import logging
import math
from dataclasses import dataclass

from triton_vllm_protocol.carrier import VERSION
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import (
    DeadlineExceededError,
    InternalError,
    InvalidArgumentError,
    RequestCancelledError,
    ResourceExhaustedError,
    TritonVLLMError,
    UnavailableError,
)
from triton_vllm_protocol.events import Done, Event, Failed
from triton_vllm_protocol.requests import Generate, Request
from triton_vllm_protocol.values import number
from triton_vllm_server.backend.lifecycle import request_log
from triton_vllm_server.backend.lifecycle.adapters import Adapters
from triton_vllm_server.backend.lifecycle.checks import check_request, lora_name_of
from triton_vllm_server.backend.lifecycle.supervisor import Supervisor
from triton_vllm_server.backend.wire.outbox import Outbox
from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.interface import Adapter, Engine, EngineFactory, Job
from triton_vllm_server.engine.stats import Stats

_log = logging.getLogger(__name__)
_read_timeout = number(0, 1e9)

_QUIET_STREAMS = 8
_MESSAGES_PER_SECOND = 1000
_MAX_STREAM_INTERVAL = 8


@dataclass(slots=True)
class _Running:
    task: asyncio.Task[None]
    choices: int
    deadline: asyncio.TimerHandle | None


class Service:
    def __init__(
        self,
        name: str,
        settings: Settings,
        placement: Placement,
        factory: EngineFactory,
        stats: Stats,
        outbox: Outbox,
    ) -> None:
        self._name = name
        self._settings = settings
        self._stats = stats
        self._outbox = outbox
        self._adapters = Adapters(settings)
        self._supervisor = Supervisor(
            lambda: factory(settings, placement, stats),
            self._adapters,
            stats,
            settings.stall_timeout,
            on_failure=self._end_all,
        )
        self._running: dict[Job, _Running] = {}
        self._choices = 0
        self._uncarried = 0
        self.draining = False

    async def start(self) -> None:
        await self._supervisor.start()

    async def stop(self) -> None:
        self.draining = True
        self._end_all(UnavailableError("the model is being unloaded"))
        await self._supervisor.stop()
        self._adapters.close()

    def submit(self, job: Job, request: Request, timeout: float | None) -> None:
        try:
            engine = self._serving_engine()
            check_request(request, self._settings, engine.facts)
            if timeout is not None:
                _read_timeout("the timeout", timeout)
            choices = self._admit(request)
            adapter = self._adapters.acquire(lora_name_of(request))
        except Exception as error:
            self.refuse(job, error)
            return
        if self._settings.enable_log_requests:
            request_log.log_start(self._settings, job, request)
        loop = asyncio.get_running_loop()
        task = loop.create_task(self._run(engine, job, request, adapter))
        task.add_done_callback(lambda _: self._release(adapter))
        deadline = None
        if timeout is not None:
            late = DeadlineExceededError(f"the request did not finish in {timeout:g} s")
            deadline = loop.call_later(timeout, self._end, job, late)
        self._running[job] = _Running(task, choices, deadline)
        self._choices += choices
        self._uncarried += not job.carried
        self._stats.open_requests += 1

    def refuse(self, job: Job, error: Exception) -> None:
        """End a request that was never admitted."""
        self._announce_end(job, _coded(error))

    def abort(self, job: Job) -> None:
        self._end(job, RequestCancelledError("the request was aborted"))

    def status(self) -> ModelStatus:
        facts, stats, trouble = self._supervisor.facts, self._stats, self._supervisor.trouble()
        return ModelStatus(
            name=self._name,
            state="draining" if self.draining else "recovering" if trouble else "serving",
            detail="the server is shutting down" if self.draining else trouble,
            task=facts.task,
            source=facts.source,
            context_length=facts.context_length,
            takes_images=facts.takes_images,
            adapters=self._adapters.names(),
            broken_adapters=self._adapters.broken_names(),
            default_adapter=self._settings.default_lora,
            open_requests=stats.open_requests,
            open_responses=self._outbox.open_responses(),
            running=stats.running,
            waiting=stats.waiting,
            kv_cache_usage=stats.kv_cache_usage,
            prompt_tokens=stats.prompt_tokens,
            generated_tokens=stats.generated_tokens,
            prefix_cache_queries=stats.prefix_cache_queries,
            prefix_cache_hits=stats.prefix_cache_hits,
            engine_restarts=stats.engine_restarts,
            protocol=VERSION,
        )

    def _serving_engine(self) -> Engine:
        if self.draining:
            raise UnavailableError("the server is shutting down")
        engine, trouble = self._supervisor.engine, self._supervisor.trouble()
        if engine is None or trouble:
            raise UnavailableError(f"the engine is being rebuilt: {trouble}")
        return engine

    def _admit(self, request: Request) -> int:
        choices: int = request.sampling.get("n", 1) if isinstance(request, Generate) else 1
        limit = self._settings.max_num_queued_reqs
        if limit and choices > limit:
            raise InvalidArgumentError(f"n is {choices}, where max_num_queued_reqs is {limit}")
        if limit and self._choices + choices > limit:
            raise ResourceExhaustedError(
                f"the queue is full (max_num_queued_reqs is {limit}); try again later"
            )
        return choices

    async def _run(
        self, engine: Engine, job: Job, request: Request, adapter: Adapter | None
    ) -> None:
        try:
            job.stream_interval = self._stream_interval(job, request)
            await engine.run(job, request, adapter)
        except Exception as error:
            self._end(job, _coded(error))
        else:
            self._end(job, None)

    def _stream_interval(self, job: Job, request: Request) -> int:
        """Tokens a message, so that requests which pay for each message stay within a budget."""
        if job.carried and isinstance(request, Generate):
            return 1
        streams = len(self._running) if job.carried else self._uncarried
        streams += self._outbox.backlog()
        if streams <= _QUIET_STREAMS:
            return 1
        demand = streams / self._stats.step_seconds
        return min(math.ceil(demand / _MESSAGES_PER_SECOND), _MAX_STREAM_INTERVAL)

    def _end(self, job: Job, error: TritonVLLMError | None) -> None:
        running = self._running.pop(job, None)
        if running is None:
            return
        self._choices -= running.choices
        self._uncarried -= not job.carried
        if running.deadline:
            running.deadline.cancel()
        if running.task is not asyncio.current_task():
            running.task.cancel()
        self._announce_end(job, error)

    def _end_all(self, error: TritonVLLMError) -> None:
        for job in list(self._running):
            self._end(job, error)

    def _announce_end(self, job: Job, error: TritonVLLMError | None) -> None:
        emit, job.emit = job.emit, _discard
        if error:
            self._stats.errors[error.code] += 1
        emit(Failed(job.id, _wire_text(error), error.reason) if error else Done(job.id))
        if self._settings.enable_log_requests:
            request_log.log_end(job, error)

    def _release(self, adapter: Adapter | None) -> None:
        self._stats.open_requests -= 1
        self._adapters.release(adapter)


def _discard(event: Event) -> None:
    """Takes what a cancelled task still emits after its request has ended."""


def _coded(error: Exception) -> TritonVLLMError:
    if isinstance(error, TritonVLLMError):
        return error
    _log.error("a request failed unexpectedly", exc_info=error)
    return InternalError(f"{type(error).__name__}: {error}")


def _wire_text(error: TritonVLLMError) -> str:
    """vLLM's messages can quote a whole schema, or text that UTF-8 cannot hold."""
    return str(error)[:2000].encode(errors="backslashreplace").decode().replace("\0", "\\x00")
