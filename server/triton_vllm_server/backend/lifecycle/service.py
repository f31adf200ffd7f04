"""Admits requests, runs each as a task, and ends each exactly once. Lives on the event loop."""

import asyncio
import math
import os
from collections.abc import Callable
from dataclasses import dataclass

from triton_vllm_protocol.carrier import VERSION
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import (
    DeadlineExceededError,
    RequestCancelledError,
    TritonVLLMError,
    UnavailableError,
)
from triton_vllm_protocol.events import Done, Failed, Used
from triton_vllm_protocol.requests import Generate, Request
from triton_vllm_protocol.values import number
from triton_vllm_protocol.wire.failures import coded, wire_text
from triton_vllm_protocol.wire.jobs import Job, discard
from triton_vllm_server.backend.lifecycle.admission import Admission
from triton_vllm_server.backend.lifecycle.checks import check_request
from triton_vllm_server.backend.lifecycle.request_log import log_request
from triton_vllm_server.backend.lifecycle.revisions import Revisions
from triton_vllm_server.backend.lifecycle.supervisor import Supervisor
from triton_vllm_server.backend.wire.outbox import Outbox
from triton_vllm_server.config.load_faults import unloaded_models
from triton_vllm_server.config.repository import deployment_of
from triton_vllm_server.config.server_folder import ServerFolder
from triton_vllm_server.config.settings import DEPLOYMENT_VARIABLE, Settings
from triton_vllm_server.engine.interface import EngineFactory, EngineSpec
from triton_vllm_server.engine.stats import Histogram, Stats

_read_timeout = number(0, 1e9)

_TICK = 0.1
_QUIET_STREAMS = 8
_MESSAGES_PER_SECOND = 1000
_MAX_STREAM_INTERVAL = 8
_SHOWN_STATS = set(ModelStatus.__struct_fields__) & vars(Stats()).keys() - {"waiting"}


@dataclass(slots=True)
class _Running:
    task: asyncio.Task[None]
    deadline: asyncio.TimerHandle | None = None
    error: TritonVLLMError | None = None


class Service:
    def __init__(
        self,
        settings: Settings,
        spec_for: Callable[[Settings], EngineSpec],
        factory: EngineFactory,
        server: ServerFolder,
        outbox: Outbox,
    ) -> None:
        self.stats = Stats()
        self.revisions = Revisions(
            settings,
            lambda each: Supervisor(spec_for(each), factory, server, self.stats, self._end),
        )
        self._outbox = outbox
        self._running: dict[Job, _Running] = {}
        self._sequences = Admission("max_num_queued_reqs", "n, times its prompts,")
        self._bytes = Admission("max_queued_bytes", "the request's size")
        repository = settings.model_folder.parent
        self._deployment = os.environ.get(DEPLOYMENT_VARIABLE) or deployment_of(repository)
        self._uncarried = self._without_engine = 0
        self.draining = False

    @property
    def settings(self) -> Settings:
        return self.revisions.current.settings

    async def stop(self) -> None:
        self.draining = True
        for job in list(self._running):
            self._end(job, UnavailableError("the model is being unloaded"))
        await self.revisions.stop()

    def submit(self, job: Job, request: Request, timeout: float | None) -> None:
        try:
            supervisor = self.revisions.current
            if reason := self._reason_to_drain():
                raise UnavailableError(reason)
            supervisor.check_can_wait(job)
            check_request(request, supervisor.settings, supervisor.facts)
            if timeout is not None:
                _read_timeout("the timeout", timeout)
            supervisor.adapters.find(request.adapter)  # an unknown one wakes nothing
            displaced = self._admit(job, request)
        except Exception as error:
            self.refuse(job, error, request)
            return
        for other, why in displaced.items():
            self._end(other, why)
        loop = asyncio.get_running_loop()
        self._running[job] = running = _Running(loop.create_task(self._run(job, request)))
        running.task.add_done_callback(lambda _: self._release(job, request, running))
        if timeout is not None:
            late = DeadlineExceededError(f"the request did not finish in {timeout:g} s")
            running.deadline = loop.call_later(timeout, self._end, job, late)
        self._uncarried += not job.carried
        self.stats.open_requests += 1

    def refuse(self, job: Job, error: Exception, request: Request | None = None) -> None:
        """End a request that was never admitted."""
        self._announce_end(job, failure := coded(error))
        self._account(job, request, failure)

    def abort(self, job: Job) -> None:
        self._end(job, RequestCancelledError("the request was aborted"))

    def status(self) -> ModelStatus:
        """This also brings the gauges up to date."""
        supervisor, stats = self.revisions.current, self.stats
        stats.healthy, stats.awake = not supervisor.trouble(), supervisor.is_serving
        stats.memory_bytes = supervisor.memory
        facts, adapters, leaving = supervisor.facts, supervisor.adapters, self._reason_to_drain()
        return ModelStatus(
            name=supervisor.name,
            state="draining" if leaving else supervisor.state(),
            detail=leaving or supervisor.trouble() or self.revisions.fault or adapters.table_fault,
            removed=self.revisions.is_removed,
            task=facts.task,
            other_tasks=facts.other_tasks,
            source=facts.source,
            context_length=facts.context_length,
            takes_images=facts.takes_images,
            max_running=facts.max_running * supervisor.instances,
            is_loading=supervisor.is_loading,
            adapters=adapters.names(),
            broken_adapters=adapters.broken_names(),
            adapter_faults=adapters.faults(),
            uploads=adapters.uploads(),
            default_adapter=self.settings.default_lora,
            fingerprints=supervisor.fingerprints(),
            deployments=(self._deployment,),
            open_responses=self._outbox.open_responses(),
            max_json_items=self.settings.max_json_items,
            max_prompt_bytes=self.settings.max_prompt_bytes,
            unloaded_models=unloaded_models(),
            waiting=stats.waiting + self._without_engine,
            **{name: getattr(stats, name) for name in _SHOWN_STATS},
            protocol=VERSION,
        )

    def _admit(self, job: Job, request: Request) -> dict[Job, TritonVLLMError]:
        """Returns the jobs that lose their place to this one, and what to tell each."""
        sequences, size = self.settings.max_num_queued_reqs, self.settings.max_queued_bytes
        displaced: dict[Job, TritonVLLMError] = {
            other: self._sequences.is_full(sequences)
            for other in self._sequences.admit(job, request.sequences, sequences)
        }
        try:
            for other in self._bytes.admit(job, job.size, size):
                displaced[other] = self._bytes.is_full(size)
        except TritonVLLMError:
            self._sequences.release(job)
            raise
        return displaced

    def _reason_to_drain(self) -> str:
        if self.draining:
            return "the server is shutting down"
        return "the model's folder has been removed" if self.revisions.is_removed else ""

    async def _run(self, job: Job, request: Request) -> None:
        try:
            supervisor = await self._until_it_can_run(job, request)
            job.stream_interval = self._stream_interval(job, request)
            await supervisor.run(job, request)
        except Exception as error:
            self._end(job, coded(error))
        else:
            self._end(job, None)

    async def _until_it_can_run(self, job: Job, request: Request) -> Supervisor:
        self._without_engine += 1
        try:
            while not (supervisor := self.revisions.current).can_run(request):
                await (asyncio.sleep(_TICK) if supervisor.is_serving else supervisor.wake(job))
            return supervisor
        finally:
            self._without_engine -= 1

    def _stream_interval(self, job: Job, request: Request) -> int:
        """Tokens a message, so that requests which pay for each message stay within a budget."""
        if isinstance(request, Generate) and not request.coalesce:
            return 1
        streams = len(self._running) if job.carried else self._uncarried
        streams += self._outbox.backlog()
        if streams <= _QUIET_STREAMS:
            return 1
        demand = streams / self.stats.step_seconds
        return min(math.ceil(demand / _MESSAGES_PER_SECOND), _MAX_STREAM_INTERVAL)

    def _end(self, job: Job, error: TritonVLLMError | None) -> None:
        running = self._running.pop(job, None)
        if running is None:
            return
        running.error = error
        self._sequences.release(job)
        self._bytes.release(job)
        self._uncarried -= not job.carried
        if running.deadline:
            running.deadline.cancel()
        if running.task is not asyncio.current_task():
            running.task.cancel()
        if not (job.metered and isinstance(error, RequestCancelledError)):  # nobody waits for that
            self._announce_end(job, error)

    def _announce_end(self, job: Job, error: TritonVLLMError | None) -> None:
        emit, job.emit = job.emit, discard
        if error:
            self.stats.errors[error.code] += 1
        if job.metered:
            emit(Used(job.id, job.usage.prompt_tokens, job.usage.output_tokens))
        emit(Failed(job.id, wire_text(error), error.reason) if error else Done(job.id))

    def _release(self, job: Job, request: Request, running: _Running) -> None:
        """The engine has let go of it, and has said what it used."""
        self.stats.open_requests -= 1
        if running.error and job.emit is not discard:
            self._announce_end(job, running.error)
        self._account(job, request, running.error)

    def _account(self, job: Job, request: Request | None, error: TritonVLLMError | None) -> None:
        if (scheduled := job.usage.scheduled) is not None:
            queue: Histogram = "background_queue" if job.background else "interactive_queue"
            self.stats.samples.append((queue, max(scheduled - job.arrived, 0)))
        if self.settings.enable_log_requests:
            log_request(self.settings, self.revisions.current.name, job, request, error)
