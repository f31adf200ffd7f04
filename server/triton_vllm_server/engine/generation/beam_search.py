"""Beam search, which vLLM runs above the engine, one token at a time. `n` is the beam's width."""

from collections.abc import AsyncIterator
from types import SimpleNamespace
from typing import Any

from vllm.sampling_params import BeamSearchParams

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.events import Delta, Started
from triton_vllm_protocol.sampling import PROMPT_FIELDS, asked_for
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_server.engine.core import Core
from triton_vllm_server.engine.generation.choice import complete
from triton_vllm_server.engine.generation.limits import check_prompt
from triton_vllm_server.engine.prompts.rendering import Rendered

_SEARCH_FIELDS = (
    "temperature",
    "ignore_eos",
    "length_penalty",
    "include_stop_str_in_output",
    "skip_special_tokens",
)
_HONOURED = frozenset(
    {
        *_SEARCH_FIELDS,
        *("use_beam_search", "n", "max_tokens", "logprobs", "stream_interval"),
        *PROMPT_FIELDS,
        *("top_p", "top_k", "min_p", "seed"),  # a search draws nothing, so these mean nothing
    }
)
_DEFAULT_MAX_TOKENS = 16


def check_beam_search(fields: dict[str, Any], model: Any) -> None:
    """For every request, with a search or without."""
    asked = asked_for(fields)
    if "use_beam_search" not in asked:
        if "length_penalty" in asked:
            raise InvalidArgumentError("length_penalty needs use_beam_search")
        return
    if ignored := asked.difference(_HONOURED):
        raise InvalidArgumentError(f"{min(ignored)} cannot be used with use_beam_search")
    width, most = fields.get("n", 1), model.max_logprobs
    if 0 <= most < 2 * width:
        raise InvalidArgumentError(
            f"n is {width}, but a beam is at most half of max_logprobs ({most}) wide"
        )


async def search_beams(
    llm: Any,
    core: Core,
    job: Job,
    prompts: list[Rendered],
    starts: list[Started],
    sampling: dict[str, Any],
    lora: Any,
) -> None:
    from vllm.entrypoints.generate.beam_search.online import BeamSearchOnlineMixin

    async def step(prompt: Any, params: Any, *_: Any, **__: Any) -> AsyncIterator[Any]:
        request = core.request(job, prompt, params, lora, sampling.get("priority", 0))
        yield SimpleNamespace(outputs=[await complete(core, job, request, llm.renderer.tokenizer)])

    engine = SimpleNamespace(generate=step, input_processor=llm.input_processor)
    host, width = SimpleNamespace(engine_client=engine, renderer=llm.renderer), sampling.get("n", 1)
    for prompt in prompts:
        check_prompt(llm, prompt.token_ids)
    for prompt, started in zip(prompts, starts, strict=True):
        room = llm.model_config.max_model_len - len(prompt.token_ids)
        params = BeamSearchParams(
            beam_width=width,
            max_tokens=min(sampling.get("max_tokens", _DEFAULT_MAX_TOKENS) or room, room),
            **{name: sampling[name] for name in _SEARCH_FIELDS if name in sampling},
        )
        async for found in BeamSearchOnlineMixin.beam_search(host, prompt.input, "", params, lora):
            job.emit(started)
            for beam in found.outputs:
                index, ending = started.index * width + beam.index, beam.finish_reason
                delta = Delta(job.id, index, beam.text, beam.token_ids, ending, beam.stop_reason)
                if "logprobs" in sampling:
                    delta.logprobs = beam.logprobs
                    delta.cumulative_logprob = beam.cumulative_logprob
                if parsing := prompt.parsing():
                    parsing.finish(delta, beam.token_ids, is_whole=True)
                job.emit(delta)
