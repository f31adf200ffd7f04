"""Runs a gRPC caller's requests through the SDK, as the HTTP routes do."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Final

import msgspec

from triton_vllm_client._calls.call import Call
from triton_vllm_gateway.api import confined
from triton_vllm_gateway.grpc.models import Models
from triton_vllm_gateway.grpc.outbox import MAX_UNREAD_BYTES, CallOutbox
from triton_vllm_gateway.http.routing import HUNG_UP, Guards
from triton_vllm_gateway.keyed_request import SMALL_BYTES, KeyedRequest
from triton_vllm_gateway.keys import demand
from triton_vllm_protocol.dialects.errors import HttpRefusal, status_of
from triton_vllm_protocol.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    Reason,
    RequestCancelledError,
    ResourceExhaustedError,
    TritonVLLMError,
    UnavailableError,
)
from triton_vllm_protocol.events import Accepted, Done, Failed, Output, Used
from triton_vllm_protocol.model_names import Target, full_name
from triton_vllm_protocol.requests import Generate, Request
from triton_vllm_protocol.sampling import check_sampling
from triton_vllm_protocol.sizes import check_json_items
from triton_vllm_protocol.wire.failures import coded, wire_text
from triton_vllm_protocol.wire.jobs import Job

logger: Final = logging.getLogger(__name__)


def for_grpc(error: Exception) -> TritonVLLMError:
    """A spent budget stops a job where it can be resumed, as a refused key does."""
    if not isinstance(error, HttpRefusal):
        return coded(error)
    if error.status in (401, 403) or error.reason == Reason.INSUFFICIENT_QUOTA:
        return PermissionDeniedError(error.message, error.reason)
    may_wait = "retry-after" in (error.headers or {})
    return (ResourceExhaustedError if may_wait else InvalidArgumentError)(error.message)


class Runner:
    """Admits each request of one gRPC call by its key as that is now, and ends it exactly once."""

    def __init__(
        self, models: Models, guards: Guards, headers: Mapping[str, str], peer: str
    ) -> None:
        self.models, self.guards, self.outbox = models, guards, CallOutbox()
        self._headers, self._peer = headers, peer
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._waiting_bytes = 0

    def start(self, job: Job, work: Callable[[KeyedRequest], Awaitable[None]]) -> None:
        keyed = KeyedRequest(self.guards.buffers, job.label[:200], self._peer, job.trace or {})
        keyed.background, keyed.cache_scope = job.background, job.cache_scope
        keyed.fingerprint = job.fingerprint
        self.guards.metrics.open_requests.inc()
        self._tasks[job] = task = asyncio.create_task(self._run(job, keyed, work))
        task.add_done_callback(partial(self._end, job, keyed))

    def abort(self, job: Job) -> None:
        if task := self._tasks.get(job):
            task.cancel()

    async def _run(
        self, job: Job, keyed: KeyedRequest, work: Callable[[KeyedRequest], Awaitable[None]]
    ) -> None:
        if self.models.is_draining:
            raise UnavailableError("the gateway is stopping")
        keyed.key = await self.guards.keys.identify(self._headers)
        if self._waiting_bytes > self.guards.settings.max_buffered_bytes:
            raise ResourceExhaustedError("too many large requests wait (--max-buffered-bytes)")
        self._waiting_bytes += job.size
        try:
            await keyed.make_room(job.size)
        finally:
            self._waiting_bytes -= job.size
        await work(keyed)

    def _end(self, job: Job, keyed: KeyedRequest, task: asyncio.Task[None]) -> None:
        del self._tasks[job]
        error: TritonVLLMError | None = None
        if task.cancelled():
            error, status = RequestCancelledError("the request was aborted"), HUNG_UP
        elif isinstance(cause := task.exception(), Exception):
            error, status = for_grpc(cause), status_of(coded(cause))
        else:
            status = 200
        keyed.end(failed=error is not None and not task.cancelled())
        if job.metered and (meter := keyed.meter):
            job.emit(Used(job.id, meter.prompt_tokens, meter.completion_tokens))
        job.emit(Failed(job.id, wire_text(error), error.reason) if error else Done(job.id))
        metrics, seconds = self.guards.metrics, time.monotonic() - job.arrived
        metrics.open_requests.dec()
        metrics.count_request("GRPC", "infer", status, seconds)
        if self.guards.settings.access_log:
            logger.info("%s", keyed.log_line("GRPC infer", status, seconds))


@dataclass
class Relay:
    """The `wire.ports.Service` and `Limits` of one name, on one gRPC call."""

    runner: Runner
    model_name: str
    max_unread_bytes: int = MAX_UNREAD_BYTES

    @property
    def settings(self) -> "Relay":
        return self

    def check_json_size(self, name: str, text: bytes) -> None:
        check_json_items(name, text, self.runner.models.catalog.max_json_items)

    def submit(self, job: Job, request: Request, timeout: float | None) -> None:
        self.runner.start(job, partial(self._run, job, request, timeout))

    def refuse(self, job: Job, error: Exception) -> None:
        async def fail(keyed: KeyedRequest) -> None:
            raise error

        self.runner.start(job, fail)

    def abort(self, job: Job) -> None:
        self.runner.abort(job)

    async def _run(
        self, job: Job, request: Request, timeout: float | None, keyed: KeyedRequest
    ) -> None:
        check = partial(check_sampling, request.sampling)
        request.sampling = await asyncio.to_thread(check) if job.size > SMALL_BYTES else check()
        if isinstance(request, Generate) and request.default_max_tokens is None:
            request.default_max_tokens = self.runner.models.settings.default_max_tokens
        adapter = request.adapter
        while True:
            request.sampling.pop("lora_name", None)
            target = await self._admit(keyed, request, adapter)
            if not job.carried:
                self.runner.outbox.answered_by(job.id, target.name)
            left = None if timeout is None else timeout - (time.monotonic() - job.arrived)
            call = self.runner.models.client.call(
                request, timeout=left, **target.address, **keyed.labels
            )
            try:
                return await _pass_on(call, job)
            except TritonVLLMError as error:
                if call.delivered or not keyed.falls_back(error):
                    raise

    async def _admit(self, keyed: KeyedRequest, request: Request, adapter: str | None) -> Target:
        models, key = self.runner.models, keyed.key
        if adapter and (base := await models.locate(key, self.model_name)):
            if base.lora is not None:
                raise InvalidArgumentError(
                    "lora_name cannot be used when the model names an adapter"
                )
            target = Target(full_name(base.status.name, adapter), base.status, adapter)
        else:
            target = await models.find(keyed, self.model_name)
            if adapter == "" and target.lora is None and target.status.default_adapter:
                target = Target(target.name, target.status, "")
        if not models.may_use(key, target):
            raise confined(key)
        repeated = sum(len(each.token_ids) for each in getattr(request, "resume", None) or ())
        if repeated and target.status.pipeline_inputs:
            raise FailedPreconditionError("a pipeline cannot continue an answer")
        if keyed.fingerprint:  # so that a replica with those weights is chosen
            keyed.fingerprints = {target.full_name: keyed.fingerprint}
        context = target.status.context_length
        models.start_metering(
            keyed, target.full_name, lambda: demand.of_request(request, _as_json(request), context)
        )
        if repeated and keyed.meter:  # which the server does not count, though it reads them
            keyed.meter.add_tokens(repeated, 0)
        return target


def _as_json(request: Request) -> bytes:
    try:
        return msgspec.json.encode(request)
    except (TypeError, RecursionError) as error:
        raise InvalidArgumentError(f"the request is malformed: {error}") from None


async def _pass_on(call: Call, job: Job) -> None:
    """Whatever does not stream is held until it is whole, so that it can start over."""

    def forward(event: Output) -> bool:
        event.id = job.id
        job.emit(event)
        return True

    def begin() -> None:
        call.delivered, call.shortcut = True, forward
        if fingerprint := call.request.fingerprint:
            job.emit(Accepted(job.id, fingerprint))
        while call.events:
            forward(call.events.popleft())

    streams = getattr(call.request.payload, "stream", False)
    try:
        call.start()
        while not call.ended:
            await call.next_event()
            if streams and call.events:
                begin()
    finally:
        call.abort()
    if not call.delivered:
        call.raise_if_failed()
        begin()
    call.raise_if_failed()
