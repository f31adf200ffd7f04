"""vLLM's scheduler with our additions: forced tokens, drafts, and turns for callers."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Final

from vllm.platforms import current_platform
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.request import RequestStatus
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from triton_vllm_server.config.machine import usable_cores
from triton_vllm_server.engine.lasting import keeping
from triton_vllm_server.engine.offload.turns import ThreadTurns
from triton_vllm_server.engine.patches.decode_slots import skip_needless_allocation
from triton_vllm_server.engine.patches.lasting_blocks import keep_blocks
from triton_vllm_server.engine.scheduling.drafts import MOST_DRAFTS
from triton_vllm_server.engine.scheduling.fair_queue import FairQueue, is_background, lane_of
from triton_vllm_server.engine.scheduling.masks import forced_tokens, mask_words, with_forced_tokens
from triton_vllm_server.engine.scheduling.outputs import CheckedOutput
from triton_vllm_server.engine.scheduling.speculation import SPECULATION, Speculation
from triton_vllm_server.engine.scheduling.step_cost import (
    GOAL_SECONDS,
    POOLING_GOAL_SECONDS,
    StepCost,
)

_FIRST_CPU_ROWS: Final = 256
_LATEST: Final = 32  # of the running requests, those that may still be reading their prompts
_LONGEST_LEAD: Final = 8192
_OTHER_CALLERS_GRAMMARS: Final = 8
_READY: Final = (RequestStatus.WAITING, RequestStatus.PREEMPTED)  # and not awaiting its grammar


class _GrammarTurns:
    """In place of vLLM's pool for compiling grammars, in which one caller's hold up all others'."""

    def __init__(self) -> None:
        at_once = (usable_cores() + 1) // 2
        pool = ThreadPoolExecutor(at_once + _OTHER_CALLERS_GRAMMARS, "grammar")
        self._turns = ThreadTurns(pool.submit, at_once)
        self.shutdown = pool.shutdown

    def submit(self, compile: Callable[[Any], Any], request: Any) -> Any:
        return self._turns.submit(str(lane_of(request)), partial(compile, request))


class Scheduler(scheduler.Scheduler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        skip_needless_allocation(self)
        is_pooling = self.vllm_config.model_config.runner_type == "pooling"
        # Only our own runner's steps are cheap enough to take many short ones.
        self._has_short_steps = is_pooling and bool(keeping.shared)
        keep_blocks(self, has_lanes=isinstance(self, FairScheduler))
        self._forcing: set[Any] = set()  # so that a step need not look at every request
        config = self.vllm_config
        self._speculation = Speculation(self) if config.additional_config.get(SPECULATION) else None
        is_cpu, whole = current_platform.is_cpu(), self.max_num_scheduled_tokens
        goal = POOLING_GOAL_SECONDS if self._has_short_steps else GOAL_SECONDS
        self._cost = StepCost(min(_FIRST_CPU_ROWS, whole) if is_cpu else whole, goal)
        self._last_ended = 0.0
        self._runner_checks_drafts = config.speculative_config is not None

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        if forced_tokens(request, 0, 1):
            self._forcing.add(request)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        if self._speculation and self._runner_checks_drafts:
            self._speculation.draft(self._cost.overhead)
        output = super().schedule(*args, **kwargs)
        output.began = began
        return output

    def get_grammar_bitmask(self, scheduler_output: Any) -> Any:
        grammars = super().get_grammar_bitmask(scheduler_output)
        if not self._forcing:
            return grammars
        self._forcing = {each for each in self._forcing if not each.is_finished()}
        words = mask_words(self.vllm_config)
        return with_forced_tokens(grammars, self._forcing, scheduler_output, words)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        if rows := scheduler_output.total_num_scheduled_tokens:
            # On a GPU, a step is scheduled while the last one runs.
            began, self._last_ended = (
                max(scheduler_output.began, self._last_ended),
                time.perf_counter(),
            )
            self._cost.learn(rows, self._last_ended - began)
            drafts = sum(map(len, scheduler_output.scheduled_spec_decode_tokens.values()))
            if rows > drafts + len(scheduler_output.num_scheduled_tokens):
                self._cost.learn_of_reading(rows, self._last_ended - began)
            self._runner_checks_drafts |= isinstance(model_runner_output, CheckedOutput)
        return outputs

    def make_spec_decoding_stats(self, so_far: Any, *args: Any, **kwargs: Any) -> Any:
        so_far = so_far or SpecDecodingStats.new(self.num_spec_tokens or MOST_DRAFTS)
        return super().make_spec_decoding_stats(so_far, *args, **kwargs)


class FairScheduler(Scheduler):
    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, context = self.scheduler_config, self.vllm_config.model_config.max_model_len
        self.waiting = FairQueue(longest_lead=max(context, _LONGEST_LEAD))
        self.structured_output_manager.executor = _GrammarTurns()
        self._whole_step: int = self.max_num_scheduled_tokens
        self._own_chunk: int = config.long_prefill_token_threshold
        self._is_cpu: bool = current_platform.is_cpu()
        self._foreign_drafts: int = 0 if self._speculation else self.num_spec_tokens
        self._admitted_none = self._was_full = False  # of the last step

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        queue = self.waiting
        preempted = self._make_room() if queue and len(queue.lanes) > 1 else []
        self._size_step()
        waiting = len(queue)
        output = super().schedule(*args, **kwargs)
        self._admitted_none = 0 < waiting <= len(queue)
        self._was_full = output.total_num_scheduled_tokens >= self.max_num_scheduled_tokens
        counts, prompts = output.num_scheduled_tokens, Counter[int]()
        if output.total_num_scheduled_tokens > len(counts):
            for id in [id for id, count in counts.items() if count > 1]:
                prompts[lane_of(self.requests[id])] += counts[id] - 1
        if preempted:  # only now, since a runner cannot drop and resume a request in one step
            queue.prepend_requests(preempted)
            ids = {each.request_id for each in preempted}
            output.preempted_req_ids = ids.union(output.preempted_req_ids or ())
        queue.charge(prompts, self.running)
        return output

    def _make_room(self) -> list[Any]:
        """vLLM itself preempts only for a running request, never for one that waits."""
        queue, running = self.waiting, self.running
        free = self.max_num_running_reqs - len(running)
        shortfall = max(queue.interactive_count(), 1) - free
        is_stuck = shortfall > 0 or self._admitted_none  # for slots, or else memory or tokens
        if not is_stuck or queue.peek_request().status not in _READY:
            return []
        may_yield = _reads_in_background if shortfall <= 0 and self._was_full else _can_resume
        preempted: list[Any] = queue.must_yield(running, may_yield, max(shortfall, 1), time.time())
        for request in preempted:
            running.remove(request)
            self._preempt_request(request, time.monotonic())
        queue.remove_requests(preempted)
        return preempted

    def _size_step(self) -> None:
        """A step that reads long prompts holds up every stream, so a shared one is kept short."""
        queue, running = self.waiting, self.running
        tokens, chunk = self._whole_step, self._own_chunk
        # On a CPU a whole step takes seconds, which whoever comes next would have to wait.
        if len(queue.lanes) > 1 or self._has_short_steps or (self._is_cpu and queue.has_background):
            # The first get their tokens first, and the last is preempted when memory runs out.
            unsorted = slice(0 if queue.has_background else -_LATEST, None)
            running[unsorted] = sorted(
                running[unsorted], key=lambda e: (is_background(lane_of(e)), e.is_prefill_chunk)
            )
            readers = [each for each in running[unsorted] if each.is_prefill_chunk]
            readers += [queue.peek_request()] if queue else []
            piece = max(map(self._least_piece, readers), default=1)
            rows = max(self._cost.shared_rows, piece)
            tokens = min(tokens, len(running) * (1 + self._foreign_drafts) + rows)
            if self.scheduler_config.enable_chunked_prefill and len({*map(lane_of, readers)}) > 1:
                chunk = chunk or max(rows // 2, piece)
        self.max_num_scheduled_tokens = tokens
        self.scheduler_config.long_prefill_token_threshold = chunk

    def _least_piece(self, request: Any) -> int:
        """With room for fewer tokens, vLLM would never read on in its prompt."""
        config, pieces = self.scheduler_config, [1]
        if not config.enable_chunked_prefill:
            return int(request.num_tokens)
        if config.disable_chunked_mm_input:
            pieces += (each.mm_position.length for each in request.mm_features or ())
        return max(*pieces, self.block_size * self.need_mamba_block_aligned_split)


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):  # type: ignore[misc]
    pass


class AsyncFairScheduler(FairScheduler, async_scheduler.AsyncScheduler):  # type: ignore[misc]
    pass


def install_scheduler(config: Any, *, fair: bool) -> None:
    """Call once the config has settled whether scheduling is asynchronous."""
    settings = config.scheduler_config
    if settings.scheduler_cls is None:
        classes = (FairScheduler, AsyncFairScheduler) if fair else (Scheduler, AsyncScheduler)
        settings.scheduler_cls = f"{__name__}.{classes[bool(settings.async_scheduling)].__name__}"


def is_fair(config: Any) -> bool:
    return _is_ours(config) and config.scheduler_config.scheduler_cls.endswith("FairScheduler")


def can_force_tokens(config: Any) -> bool:
    """Not where a step is planned before it is known how many tokens the last has made."""
    return (
        _is_ours(config)
        and not (config.speculative_config and config.scheduler_config.async_scheduling)
        and not getattr(config.model_config, "is_diffusion", False)
    )


def _is_ours(config: Any) -> bool:
    return str(config.scheduler_config.scheduler_cls).startswith(__name__)


def _can_resume(request: Any) -> bool:
    """A prompt's logprobs are sent only once, and an embedding is about to end."""
    return request.sampling_params is not None and request.sampling_params.prompt_logprobs is None


def _reads_in_background(request: Any) -> bool:
    return request.is_prefill_chunk and is_background(lane_of(request)) and _can_resume(request)
