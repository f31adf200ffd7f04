"""The one way into vLLM's core, and the one loop that takes each of its steps.

vLLM's own front end wakes a task and passes several generators for every token of every request.
"""

import asyncio
import contextlib
import copy
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any, Final

from vllm.v1.engine import EngineCoreEventType

from triton_vllm_protocol.errors import InternalError, InvalidArgumentError
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_server.engine.generation.limits import check_prompt
from triton_vllm_server.engine.interface import engine_stopped
from triton_vllm_server.engine.offload.turns import LoopTurns
from triton_vllm_server.engine.offload.work import rendered
from triton_vllm_server.engine.scheduling.fair_queue import ticket
from triton_vllm_server.engine.scheduling.scheduler import is_fair
from triton_vllm_server.engine.stats import Stats

_SMOOTHING: Final = 0.1


class Sequence(ABC):
    """One request of the core: a choice of an answer, or an input to pool."""

    group: "_Group"
    made = 0  # tokens
    queued = scheduled = first_output = 0.0  # by the machine's monotonic clock

    def __init__(self, request: Any) -> None:
        self.request = copy.copy(request)

    @abstractmethod
    def take(self, output: Any, logprobs: Any) -> str | None:
        """What a step has made for it. Returns its finish reason, once it has one."""


class _Group:
    """The sequences of one call of `Core.run`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.open: set[str] = set()
        self.is_whole = False  # all of them have been submitted
        self.ended: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()

    def end(self, error: Exception | None = None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)


class Core:
    def __init__(self, llm: Any, tasks: tuple[str, ...], stats: Stats) -> None:
        self.weights = ""
        """What tells them from any others, for blocks that outlive this engine."""
        self.turns = LoopTurns()
        self._llm, self._tasks, self._stats = llm, tasks, stats
        self._client = llm.engine_core
        self._is_traced = llm.observability_config.otlp_traces_endpoint is not None
        self._sequences: dict[str, Sequence] = {}
        self._numbers = itertools.count()  # callers' own ids collide
        self._queues: dict[int, tuple[int, int, float]] = {}  # by data-parallel engine
        self._busy_since: float | None = None
        llm.output_handler.cancel()
        llm.output_handler = asyncio.create_task(self._take_steps())

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    def count_choices(self, n: int) -> None:
        self._stats.samples.append(("request_params_n", n))

    def request(self, job: Job, prompt: Any, params: Any, lora: Any, priority: int = 0) -> Any:
        """vLLM's own, once it has checked the rendered prompt and its parameters."""
        check_prompt(self._llm, prompt.get("prompt_token_ids"))
        # The length comes first, so that no `cache_salt` of a caller's leads into another.
        salt = f"{len(job.cache_scope)}:{job.cache_scope}{prompt.get('cache_salt') or ''}"
        adapter = lora.lora_name.rpartition("@")[2] if lora else ""
        prompt = prompt | {"cache_salt": f"{self.weights}+{adapter}+{salt}"}
        if is_fair(config := self._llm.vllm_config):
            priority = ticket(job.caller, priority, background=job.background, weight=job.weight)
        elif priority and config.scheduler_config.policy != "priority":
            raise InvalidArgumentError(
                'priority needs "scheduling_policy": "priority" in model.json, or none at all'
            )
        options = {"lora_request": lora, "trace_headers": job.trace if self._is_traced else None}
        return self._llm.input_processor.process_inputs(
            "", prompt, params, supported_tasks=self._tasks, priority=priority, **options
        )

    async def run(self, job: Job, sequences: Collection[Sequence]) -> None:
        """Until all have ended, or one has failed. Cancelling it frees their work."""
        rendered()
        group = _Group(job)
        try:
            for place, sequence in enumerate(sequences):
                request = sequence.request
                # The core's cache expects pictures in the order of rendering.
                if place and not request.mm_features:
                    await self.turns.take(job.caller)
                if group.ended.done():
                    break
                request.request_id = request.external_req_id = id = f"triton-{next(self._numbers)}"
                sequence.group, self._sequences[id] = group, sequence
                group.open.add(id)
                group.is_whole = place == len(sequences) - 1
                await self._client.add_request_async(request)
            if (group.open or group.ended.done()) and (error := await group.ended):
                raise error
        finally:
            if unfinished := list(group.open):
                for id in unfinished:
                    del self._sequences[id]
                with contextlib.suppress(Exception):  # a dead core has no work to free
                    await self._client.abort_requests_async(unfinished)

    async def _take_steps(self) -> None:
        try:
            while True:
                step = await self._client.get_output_async()
                if stopped := self._take_step(step):
                    await self._client.abort_requests_async(stopped)
        except Exception as error:  # the core has died
            for sequence in self._sequences.values():
                sequence.group.end(error)

    def _take_step(self, step: Any) -> list[str]:
        """Returns the ids of the sequences that a stop string has ended."""
        find, now, stopped, tokens = self._sequences.get, step.timestamp, [], 0
        packed = getattr(step, "packed_logprobs", None)  # from vLLM 0.36
        for place, output in enumerate(step.outputs):
            if (sequence := find(output.request_id)) is None or sequence.group.ended.done():
                continue
            try:
                if not sequence.first_output:
                    self._begin(sequence, output, now)
                if output.finish_reason is not None:
                    self._check_ending(output)
                sequence.made += (count := len(output.new_token_ids))
                tokens += count
                logprobs = (
                    packed.slice_request(place) if packed else getattr(output, "new_logprobs", None)
                )
                if reason := sequence.take(output, logprobs):
                    self._finish(sequence, output, reason, now)
                    stopped += [output.request_id] * (output.finish_reason is None)
            except Exception as error:  # such as a parser's, which is this request's alone
                sequence.group.end(error)
        self._count_step(step, tokens)
        return stopped

    def _begin(self, sequence: Sequence, output: Any, now: float) -> None:
        times = {event.type: event.timestamp for event in reversed(output.events or ())}
        sequence.first_output = now
        sequence.scheduled = times.get(EngineCoreEventType.SCHEDULED, now)
        sequence.queued = times.get(EngineCoreEventType.QUEUED, sequence.scheduled)
        if (usage := sequence.group.job.usage).scheduled is None:
            usage.scheduled, usage.first_token = sequence.scheduled, now
        self._stats.prompt_tokens += len(sequence.request.prompt_token_ids)
        if sequence.request.sampling_params:
            waited = time.time() - sequence.request.arrival_time
            self._stats.samples.append(("time_to_first_token_seconds", waited))

    def _check_ending(self, output: Any) -> None:
        for missed in getattr(output, "mm_cache_miss_hashes", None) or ():
            self._llm.renderer.mm_processor_cache.invalidate(missed)
        if str(output.finish_reason) == "abort":  # not by us, since we forget those that we abort
            raise engine_stopped("it aborted the request")
        if str(output.finish_reason) == "error":
            raise InternalError("the engine failed on this request; see the server's log")

    def _finish(self, sequence: Sequence, output: Any, reason: str, now: float) -> None:
        request, group = sequence.request, sequence.group
        if request.sampling_params:
            self._count_ending(sequence, reason, len(request.prompt_token_ids), now)
        elif group.is_whole and len(group.open) == 1:  # each sample is a call into Triton
            self._count_ending(sequence, reason, group.job.usage.prompt_tokens, now)
        if self._is_traced:
            self._trace(sequence, output, now)
        del self._sequences[request.request_id]
        group.open.remove(request.request_id)
        if group.is_whole and not group.open:
            group.end()

    def _count_ending(self, sequence: Sequence, reason: str, prompt: int, now: float) -> None:
        """Of each choice of an answer, but once for all the inputs that a request pools."""
        add = self._stats.samples.append
        self._stats.finishes[reason] += 1
        add(("e2e_request_latency_seconds", time.time() - sequence.request.arrival_time))
        add(("request_prompt_tokens", prompt))
        if sequence.request.sampling_params:
            add(("request_generation_tokens", sequence.made))
        if sequence.made > 1:
            seconds = now - sequence.first_output
            add(("time_per_output_token_seconds", seconds / (sequence.made - 1)))

    def _trace(self, sequence: Sequence, output: Any, now: float) -> None:
        """vLLM's own span."""
        request, seconds = sequence.request, time.time()
        stats = SimpleNamespace(
            arrival_time=request.arrival_time,
            queued_ts=sequence.queued,
            scheduled_ts=sequence.scheduled,
            first_token_ts=sequence.first_output,
            last_token_ts=now,
            first_token_latency=seconds - request.arrival_time - (now - sequence.first_output),
            num_generation_tokens=sequence.made,
        )
        shown = {n: getattr(request.params, n, None) for n in ("top_p", "temperature", "n")}
        shown |= {name: getattr(request, name) for name in ("prompt_token_ids", "prompt_embeds")}
        shown["max_tokens_param"] = getattr(request.params, "max_tokens", None)
        state = SimpleNamespace(stats=stats, external_req_id=request.request_id, **shown)
        step = SimpleNamespace(iteration_timestamp=seconds)
        self._llm.output_processor.do_tracing(output, state, step)

    def _count_step(self, step: Any, tokens: int) -> None:
        stats = self._stats
        stats.steps += 1
        stats.generated_tokens += tokens
        if tokens and self._busy_since:
            seconds = max(step.timestamp - self._busy_since, 1e-4)
            stats.step_seconds += _SMOOTHING * (seconds - stats.step_seconds)
        self._busy_since = step.timestamp if tokens and self._sequences else None
        if (scheduler := step.scheduler_stats) is not None:
            waiting = scheduler.num_waiting_reqs + scheduler.num_skipped_waiting_reqs
            levels = (scheduler.num_running_reqs, waiting, scheduler.kv_cache_usage)
            self._queues[step.engine_index] = levels
            running, queued, usage = zip(*self._queues.values(), strict=True)
            stats.running, stats.waiting = sum(running), sum(queued)
            stats.kv_cache_usage = max(usage)
            stats.prefix_cache_queries += scheduler.prefix_cache_stats.queries
            stats.prefix_cache_hits += scheduler.prefix_cache_stats.hits
            if drafts := scheduler.spec_decoding_stats:
                stats.drafted_tokens += drafts.num_draft_tokens
                stats.accepted_tokens += drafts.num_accepted_tokens
