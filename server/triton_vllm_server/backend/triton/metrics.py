"""Copies `Stats` to Triton's metrics port. Each update is a call into Triton, so a thread of its
own makes them, a few times a second and only for what has changed."""

from __future__ import annotations  # Triton binds most of pb_utils only after the import

import ctypes
import itertools
import logging
import threading
from collections.abc import Iterator

import triton_python_backend_utils as pb_utils

from triton_vllm_protocol.errors import ERRORS_BY_CODE
from triton_vllm_server.engine.stats import Histogram, Stats

_log = logging.getLogger(__name__)
_FLUSH_SECONDS = 0.25
_FLUSHES_A_REFRESH = 12

_FINISHES = "vllm:request_success_total"
_ERRORS = "triton_vllm:request_errors_total"
_LABELLED = {
    _FINISHES: ("finished_reason", "Choices that ended normally."),
    _ERRORS: ("code", "Requests that ended with an error."),
}
# By metric name: the field of `Stats`, and the help text. Names that end in _total are counters.
_SCALARS = {
    "vllm:prompt_tokens_total": ("prompt_tokens", "Prompt tokens processed."),
    "vllm:generation_tokens_total": ("generated_tokens", "Tokens generated."),
    "vllm:prefix_cache_queries_total": ("prefix_cache_queries", "Tokens looked up in the cache."),
    "vllm:prefix_cache_hits_total": ("prefix_cache_hits", "Tokens found in the prefix cache."),
    "vllm:spec_decode_num_draft_tokens_total": ("drafted_tokens", "Tokens drafted."),
    "vllm:spec_decode_num_accepted_tokens_total": ("accepted_tokens", "Drafts accepted."),
    "vllm:num_requests_running": ("running", "Requests in the engine's batch."),
    "vllm:num_requests_waiting": ("waiting", "Requests queued in the engine."),
    "vllm:kv_cache_usage_perc": ("kv_cache_usage", "The share of the KV cache in use, 0 to 1."),
    "triton_vllm:open_requests": ("open_requests", "Requests admitted and not ended."),
    "triton_vllm:engine_healthy": ("healthy", "1 while the model takes requests."),
    "triton_vllm:engine_awake": ("awake", "1 while the model has an engine that serves."),
    "triton_vllm:engine_memory_bytes": ("memory_bytes", "Memory that the engine holds."),
    "triton_vllm:engine_restarts_total": ("engine_restarts", "Engines rebuilt after a failure."),
}
_LEVELS = ("vllm:kv_cache_usage_perc", "triton_vllm:engine_healthy", "triton_vllm:engine_awake")


def _ladder(lowest_power: int, highest_power: int) -> list[float]:
    powers = range(lowest_power, highest_power + 1)
    return [float(f"{step}e{power}") for power in powers for step in (1, 2, 5)]


_HISTOGRAMS: dict[Histogram, tuple[list[float], str]] = {
    "time_to_first_token_seconds": (_ladder(-3, 2), "From arrival to the first token."),
    "time_per_output_token_seconds": (_ladder(-3, 0), "Each request's mean time between tokens."),
    "e2e_request_latency_seconds": (_ladder(-2, 3), "From arrival to the last token."),
    "request_prompt_tokens": (_ladder(0, 5), "Prompt tokens of each request."),
    "request_generation_tokens": (_ladder(0, 5), "Tokens generated for each request."),
    "request_params_n": (_ladder(0, 1), "The n of each request."),
}
_QUEUE_TIME = ("triton_vllm:queue_time_seconds", "From arrival to the engine's first step on it.")
_QUEUES: dict[Histogram, str] = {
    "interactive_queue": "interactive",
    "background_queue": "background",
}


class Metrics:
    def __init__(self, stats: Stats, labels: dict[str, str]) -> None:
        self._stats = stats
        self._labels = labels
        self._families: dict[str, pb_utils.MetricFamily] = {}
        self._series: dict[tuple[str, str], pb_utils.Metric] = {}
        self._published: dict[tuple[str, str], float] = {}
        self._histograms = {
            name: self._family(f"vllm:{name}", about, pb_utils.MetricFamily.HISTOGRAM).Metric(
                labels=labels, buckets=buckets
            )
            for name, (buckets, about) in _HISTOGRAMS.items()
        }
        queue_time = self._family(*_QUEUE_TIME, pb_utils.MetricFamily.HISTOGRAM)
        for name, kind in _QUEUES.items():
            self._histograms[name] = queue_time.Metric(
                labels=labels | {"class": kind}, buckets=_ladder(-3, 3)
            )
        # Series that start at 0, so that rate() sees their first event.
        stats.finishes.update(dict.fromkeys(("stop", "length"), 0))
        stats.errors.update(dict.fromkeys(ERRORS_BY_CODE, 0))
        self._flush()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        self._flush()
        # Never free them. Triton gives a model's instances, and the old and new one in a reload,
        # the same series; freeing it for one leaves the others writing to freed memory.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _run(self) -> None:
        flushes = itertools.count()
        while not self._stopping.wait(_FLUSH_SECONDS):
            try:
                self._flush(refresh=next(flushes) % _FLUSHES_A_REFRESH == 0)
            except pb_utils.TritonModelException as error:
                _log.error("metrics could not be updated: %s", error)

    def _flush(self, *, refresh: bool = True) -> None:
        """`refresh` also sets the unchanged levels, which a departing instance may overwrite."""
        for name, label, value in self._values():
            key = (name, label)
            if key not in self._series:
                self._series[key] = self._new_series(name, label)
            change = value - self._published.get(key, 0)
            if name in _LEVELS and (change or refresh):
                self._series[key].set(value)
            elif change:  # counts move by their changes, so that a model's instances add up
                self._series[key].increment(change)
            self._published[key] = value
        samples = self._stats.samples
        for _ in range(len(samples)):
            histogram, value = samples.popleft()
            self._histograms[histogram].observe(value)

    def _values(self) -> Iterator[tuple[str, str, float]]:
        for name, (field, _) in _SCALARS.items():
            yield name, "", float(getattr(self._stats, field))
        for name, counts in ((_FINISHES, self._stats.finishes), (_ERRORS, self._stats.errors)):
            for label, count in dict(counts).items():
                yield name, label, count

    def _new_series(self, name: str, label: str) -> pb_utils.Metric:
        kinds = pb_utils.MetricFamily
        label_name, about = _LABELLED.get(name) or _SCALARS[name]
        family = self._family(
            name, about, kinds.COUNTER if name.endswith("_total") else kinds.GAUGE
        )
        return family.Metric(labels=self._labels | ({label_name: label} if label else {}))

    def _family(self, name: str, about: str, kind: int) -> pb_utils.MetricFamily:
        if name not in self._families:
            self._families[name] = pb_utils.MetricFamily(name=name, description=about, kind=kind)
        return self._families[name]
