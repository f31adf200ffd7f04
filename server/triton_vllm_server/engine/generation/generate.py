"""Runs one text request on the engine and emits its events."""

import contextlib
import itertools
from collections.abc import AsyncGenerator
from typing import Any

from vllm.sampling_params import (
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.events import Delta, Logprob, Started, TokenLogprobs
from triton_vllm_protocol.requests import Generate, Resume
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.checkpoint.generation_config import GenerationDefaults
from triton_vllm_server.engine.generation.beam_search import beam_search, check_beam_search
from triton_vllm_server.engine.generation.logprobs import has_logprobs
from triton_vllm_server.engine.generation.prompts import Prompts
from triton_vllm_server.engine.generation.reply_size import fit_reply
from triton_vllm_server.engine.generation.resume import resume
from triton_vllm_server.engine.generation.submit import for_raw_text, submit
from triton_vllm_server.engine.interface import Job
from triton_vllm_server.engine.offload.work import aside, in_thread, mark_heavy

_NOT_FOR_THE_SAMPLER = frozenset(
    {
        "add_special_tokens",
        "cache_salt",
        "length_penalty",
        "lora_name",
        "priority",
        "truncate_prompt_tokens",
        "use_beam_search",
    }
)
_KNOWN_TO_THIS_VLLM = frozenset(SamplingParams.__struct_fields__)
_LOWEST_LOGPROB = -9999.0  # for minus infinity, which JSON lacks; OpenAI's API does the same
_POSITIONS_INLINE = 16

_numbers = itertools.count()


def new_request_id() -> str:
    """Callers' own ids collide."""
    return f"triton-{next(_numbers)}"


async def generate(
    llm: Any,
    prompts: Prompts,
    settings: Settings,
    defaults: GenerationDefaults,
    job: Job,
    request: Generate,
    lora: Any,
) -> None:
    check_beam_search(request.sampling, llm.model_config)
    prompt = await aside(prompts.render(request))
    started = Started(job.id, len(prompt["prompt_token_ids"]))
    if job.echo:
        started.prompt_text = request.text or prompts.text_of(prompt)
    request_id = new_request_id()
    if request.sampling.get("use_beam_search"):
        outputs = beam_search(llm, job, prompt, request.sampling, request_id, lora)
    else:
        params = _sampling_params(request, defaults)
        if has_logprobs(params):
            asked = [(started.prompt_tokens, params)]
            fit_reply(settings, llm.model_config, asked, is_open_ended=params.max_tokens is None)
            mark_heavy()
        options = {
            "lora_request": lora,
            "trace_headers": job.trace,
            "priority": request.sampling.get("priority", 0),
            **for_raw_text(settings),
        }
        if request.resume is None:
            outputs = submit(llm, job, prompt, params, request_id, **options)
        else:
            delivered = [request.resume] if isinstance(request.resume, Resume) else request.resume
            outputs = resume(llm, job, prompt, params, request_id, delivered, **options)
    await _emit_all(job, started, outputs)


async def _emit_all(job: Job, started: Started, outputs: AsyncGenerator[Any, None]) -> None:
    is_first = True
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            if is_first:
                is_first = False
                started.cached_tokens = output.num_cached_tokens or 0
                if (scores := output.prompt_logprobs) is not None:
                    started.prompt_logprobs = await _converted(scores)
                job.emit(started)
            for choice in output.outputs:
                tokens = list(choice.token_ids)
                delta = Delta(job.id, choice.index, choice.text, tokens, choice.finish_reason)
                if choice.logprobs is not None:
                    delta.logprobs = await _converted(choice.logprobs)
                    delta.cumulative_logprob = choice.cumulative_logprob
                job.emit(delta)


async def _converted(positions: list[Any]) -> list[Any]:
    def convert() -> list[TokenLogprobs | None]:
        return [each and _candidates(each) for each in positions]

    return convert() if len(positions) <= _POSITIONS_INLINE else await in_thread(convert)


def _candidates(position: dict[int, Any]) -> TokenLogprobs:
    return {
        token: Logprob(max(_LOWEST_LOGPROB, each.logprob), each.rank, each.decoded_token)
        for token, each in position.items()
    }


def _sampling_params(request: Generate, defaults: GenerationDefaults) -> Any:
    sampling = defaults.under(request.sampling)
    fields = {name: value for name, value in sampling.items() if name not in _NOT_FOR_THE_SAMPLER}
    if unknown := fields.keys() - _KNOWN_TO_THIS_VLLM:
        raise InvalidArgumentError(f"{min(unknown)} needs a newer vLLM than this server has")
    if "structured_outputs" in fields:
        fields["structured_outputs"] = StructuredOutputsParams(**fields["structured_outputs"])
    if "repetition_detection" in fields:
        fields["repetition_detection"] = RepetitionDetectionParams(**fields["repetition_detection"])
    if not request.stream:
        fields.pop("stream_interval", None)
    kind = RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY
    defaults.complete(params := SamplingParams(**fields, output_kind=kind, skip_clone=True))
    return params
