"""Feeds `Stats` from each engine step, in place of vLLM's loggers, which work for every token."""

import logging
from typing import Any

from triton_vllm_server.engine.stats import Stats

_log = logging.getLogger(__name__)
_SMOOTHING = 0.1


class StatLogger:
    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._queues: dict[int, tuple[int, int, float]] = {}  # by data-parallel engine

    def record(
        self, scheduler_stats: Any, iteration_stats: Any, engine_idx: int = 0, **_: Any
    ) -> None:
        self._stats.steps += 1
        try:
            if scheduler_stats is not None:
                self._record_queues(scheduler_stats, engine_idx)
            if iteration_stats is not None:
                self._record_requests(iteration_stats)
        except Exception:  # it would end vLLM's output loop
            _log.exception("an engine step could not be counted")

    def record_admission_rejection(self, reason: str) -> None:
        """Counted where the request ends, by its error code."""

    def _record_queues(self, scheduler: Any, engine: int) -> None:
        stats = self._stats
        waiting = scheduler.num_waiting_reqs + scheduler.num_skipped_waiting_reqs
        self._queues[engine] = (scheduler.num_running_reqs, waiting, scheduler.kv_cache_usage)
        running, queued, usage = zip(*self._queues.values(), strict=True)
        stats.running, stats.waiting, stats.kv_cache_usage = sum(running), sum(queued), max(usage)
        stats.prefix_cache_queries += scheduler.prefix_cache_stats.queries
        stats.prefix_cache_hits += scheduler.prefix_cache_stats.hits

    def _record_requests(self, step: Any) -> None:
        stats, add = self._stats, self._stats.samples.append
        stats.prompt_tokens += step.num_prompt_tokens
        stats.generated_tokens += step.num_generation_tokens
        if gaps := step.inter_token_latencies_iter:
            stats.step_seconds += _SMOOTHING * (max(gaps[0], 1e-4) - stats.step_seconds)
        for seconds in step.time_to_first_tokens_iter:
            add(("time_to_first_token_seconds", seconds))
        for n in step.n_params_iter:
            add(("request_params_n", n))
        for request in step.finished_requests:
            stats.finishes[str(request.finish_reason)] += 1
            add(("e2e_request_latency_seconds", request.e2e_latency))
            add(("request_prompt_tokens", request.num_prompt_tokens))
            add(("request_generation_tokens", request.num_generation_tokens))
            if request.num_generation_tokens > 1:
                add(("time_per_output_token_seconds", request.mean_time_per_output_token))
