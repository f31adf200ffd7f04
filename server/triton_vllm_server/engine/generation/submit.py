"""The one way into the engine, for tensors, the SDK and HTTP alike."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Final

from vllm.sampling_params import RequestOutputKind

from triton_vllm_protocol.errors import InternalError, InvalidArgumentError
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.generation import limits
from triton_vllm_server.engine.generation.aborted import AbortWitness
from triton_vllm_server.engine.generation.logprobs import LogprobTexts, has_logprobs
from triton_vllm_server.engine.generation.prompts import EngineInput
from triton_vllm_server.engine.interface import Job, engine_stopped
from triton_vllm_server.engine.offload.turns import LoopTurns
from triton_vllm_server.engine.offload.work import rendered
from triton_vllm_server.engine.scheduling.fair_queue import ticket
from triton_vllm_server.engine.scheduling.scheduler import is_fair

_turns: Final = LoopTurns()


async def submit(
    llm: Any, job: Job, prompt: EngineInput, params: Any, request_id: str, **options: Any
) -> AsyncGenerator[Any, None]:
    """Yield the engine's outputs. Closing the generator frees the work."""
    if params.structured_outputs:
        await llm.grammars.check(params, llm.renderer.tokenizer)
    await _await_turn(llm, job, prompt)
    options["priority"] = _priority(llm, job, options.get("priority", 0))
    limits.check_sampling_params(llm, params)
    if params.output_kind == RequestOutputKind.DELTA and params.stream_interval is None:
        params.stream_interval = job.stream_interval
    texts = None
    if has_logprobs(params):
        texts = LogprobTexts(llm.renderer.tokenizer if params.detokenize else None)
    witness, usage, is_first = AbortWitness(llm), job.usage, True
    outputs = witness.generate(_in_scope(job, prompt), params, request_id, **options)
    try:
        async with aclosing(outputs):
            async for output in outputs:
                if is_first:
                    is_first = False
                    times = output.metrics
                    _count_start(
                        job, output, times and times.scheduled_ts, times and times.first_token_ts
                    )
                _count_choices(job, output)
                if texts:
                    await texts.fill_in(output)
                yield output
    finally:
        if unread := witness.unread_tokens():
            usage.output_tokens += unread
            usage.prompt_tokens += len(prompt.get("prompt_token_ids", ())) if is_first else 0


def for_raw_text(settings: Settings) -> dict[str, Any]:
    """With a reasoning parser, vLLM holds a grammar back until the thinking ends. A parser that we
    chose must not do that to an answer which nothing parses."""
    return {} if "reasoning_parser" in settings.engine_args else {"reasoning_ended": True}


async def submit_embedding(llm: Any, job: Job, prompt: EngineInput, **options: Any) -> Any:
    await _await_turn(llm, job, prompt)
    options["priority"] = _priority(llm, job, options["priority"])
    (output,) = [each async for each in llm.encode(prompt=_in_scope(job, prompt), **options)]
    _count_start(job, output, None, None)  # vLLM does not say when its one step began
    return output


async def _await_turn(llm: Any, job: Job, prompt: EngineInput) -> None:
    rendered()
    if "mm_hashes" not in prompt:  # the core's cache expects pictures in the order of rendering
        await _turns.take(job.caller)
    limits.check_prompt(llm, prompt.get("prompt_token_ids"))


def _in_scope(job: Job, prompt: EngineInput) -> EngineInput:
    """The length comes first, so that no `cache_salt` of a caller's leads into another scope."""
    if not (scope := job.cache_scope):
        return prompt
    return {**prompt, "cache_salt": f"{len(scope)}:{scope}{prompt.get('cache_salt') or ''}"}


def _priority(llm: Any, job: Job, own: int) -> int:
    if is_fair(llm.vllm_config):
        return ticket(job.caller, own, background=job.background, weight=job.weight)
    if own and llm.vllm_config.scheduler_config.policy != "priority":
        raise InvalidArgumentError(
            'priority needs "scheduling_policy": "priority" in model.json, or none at all'
        )
    return own


def _count_start(job: Job, output: Any, scheduled: float | None, first_token: float | None) -> None:
    usage, now = job.usage, time.monotonic()
    usage.prompt_tokens += len(output.prompt_token_ids or ())
    if usage.scheduled is None:
        usage.scheduled, usage.first_token = scheduled or now, first_token or now


def _count_choices(job: Job, output: Any) -> None:
    usage = job.usage
    for choice in output.outputs:
        usage.output_tokens += len(choice.token_ids)
        usage.finish_reason = choice.finish_reason or usage.finish_reason
        if choice.finish_reason == "abort":  # not by us: we close the generator
            raise engine_stopped("it aborted the request")
        if choice.finish_reason == "error":
            raise InternalError("the engine failed on this request; see the server's log")
