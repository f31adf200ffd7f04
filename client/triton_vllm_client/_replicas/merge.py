"""Makes one answer out of what several replicas say."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Final, TypeVar

import msgspec

from triton_vllm_client._policy import EngineLoadingError
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import TritonVLLMError

STRAGGLER_WAIT: Final = 1.0
_MAX_REASONS: Final = 4
_STATES: Final = ("serving", "waking", "sleeping", "recovering", "failed", "draining")  # best first
_COUNTS: Final = (
    "open_requests",
    "open_responses",
    "max_running",
    "running",
    "waiting",
    "prompt_tokens",
    "generated_tokens",
    "prefix_cache_queries",
    "prefix_cache_hits",
    "engine_restarts",
    "memory_bytes",
)

_T = TypeVar("_T")


async def collect(
    queries: Sequence[asyncio.Future[_T | TritonVLLMError]], suffices: Callable[[_T], bool]
) -> list[_T]:
    """The answers, without waiting long for the rest once one suffices. Raises if there is none."""
    answers: list[_T] = []
    errors: list[TritonVLLMError] = []
    pending = set(queries)
    while pending:
        enough = any(map(suffices, answers))
        done, pending = await asyncio.wait(
            pending,
            timeout=STRAGGLER_WAIT if enough else None,
            return_when=asyncio.ALL_COMPLETED if enough else asyncio.FIRST_COMPLETED,
        )
        for result in (query.result() for query in queries if query in done):
            if isinstance(result, TritonVLLMError):
                errors.append(result)
            else:
                answers.append(result)
        if enough:
            break
    if not answers:
        raise merge_errors([error for error in errors if not error.retryable] or errors)
    return answers


def merge_errors(errors: Sequence[TritonVLLMError]) -> TritonVLLMError:
    """One with the reasons of all, of the first one's kind or of one that is worth waiting for."""
    reasons = list(dict.fromkeys(error.message for error in errors))
    if len(reasons) > _MAX_REASONS:
        reasons[_MAX_REASONS:] = [f"and {len(reasons) - _MAX_REASONS} more"]
    loading = (error for error in errors if isinstance(error, EngineLoadingError))
    return next(loading, errors[0]).copy("; ".join(reasons))


def rank_state(state: str) -> int:
    return _STATES.index(state) if state in _STATES else len(_STATES)


def merge_statuses(statuses: Sequence[ModelStatus]) -> ModelStatus:
    """Describe the model as the replicas in the best state do, and add up the counts of all."""
    if len(statuses) == 1:
        return statuses[0]
    best = min(statuses, key=lambda status: rank_state(status.state))
    peers = [status for status in statuses if status.state == best.state]
    able = [status for status in statuses if status.healthy] or peers
    adapters = {name for status in able for name in status.adapters}
    broken = {name for status in able for name in status.broken_adapters} - adapters
    return msgspec.structs.replace(
        best,
        context_length=min(status.context_length for status in able),
        adapters=tuple(sorted(adapters)),
        broken_adapters=tuple(sorted(broken)),
        adapter_faults={name: why for each in able for name, why in each.adapter_faults.items()},
        uploads={name: each for status in able for name, each in status.uploads.items()},
        deployments=tuple(sorted({name for each in statuses for name in each.deployments})),
        unloaded_models={k: why for each in statuses for k, why in each.unloaded_models.items()},
        kv_cache_usage=sum(status.kv_cache_usage for status in peers) / len(peers),
        **{count: sum(getattr(status, count) for status in statuses) for count in _COUNTS},
    )
