"""Beam search, which vLLM runs above the engine, one token at a time. `n` is the beam's width."""

from collections.abc import AsyncGenerator, Collection
from functools import partial
from types import SimpleNamespace
from typing import Any

from vllm.sampling_params import BeamSearchParams

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.sampling import asked_for
from triton_vllm_server.engine.generation.limits import check_prompt
from triton_vllm_server.engine.generation.prompts import EngineInput
from triton_vllm_server.engine.generation.submit import submit
from triton_vllm_server.engine.interface import Job

_SEARCH_FIELDS = ("temperature", "ignore_eos", "length_penalty", "include_stop_str_in_output")
_HONOURED = frozenset(
    {
        *_SEARCH_FIELDS,
        *("use_beam_search", "n", "max_tokens", "lora_name", "logprobs"),
        *("add_special_tokens", "truncate_prompt_tokens", "cache_salt", "priority"),
        *("top_p", "top_k", "min_p", "seed"),  # a search draws nothing, so these mean nothing
    }
)
_DEFAULT_MAX_TOKENS = 16


def check_beam_search(fields: dict[str, Any], model: Any, honoured: Collection[str] = ()) -> None:
    """For every request, with a search or without. Its way in may honour further fields."""
    asked = asked_for(fields)
    if "use_beam_search" not in asked:
        if "length_penalty" in asked:
            raise InvalidArgumentError("length_penalty needs use_beam_search")
        return
    if ignored := asked.difference(_HONOURED, honoured):
        raise InvalidArgumentError(f"{min(ignored)} cannot be used with use_beam_search")
    width, most = fields.get("n", 1), model.max_logprobs
    if 0 <= most < 2 * width:
        raise InvalidArgumentError(
            f"n is {width}, but a beam is at most half of max_logprobs ({most}) wide"
        )


async def beam_search(
    llm: Any, job: Job, prompt: EngineInput, sampling: dict[str, Any], request_id: str, lora: Any
) -> AsyncGenerator[Any, None]:
    from vllm.entrypoints.generate.beam_search.online import BeamSearchOnlineMixin

    check_prompt(llm, prompt["prompt_token_ids"])
    room = llm.model_config.max_model_len - len(prompt["prompt_token_ids"])
    params = BeamSearchParams(
        beam_width=sampling.get("n", 1),
        max_tokens=min(sampling.get("max_tokens", _DEFAULT_MAX_TOKENS) or room, room),
        **{name: sampling[name] for name in _SEARCH_FIELDS if name in sampling},
    )
    steps = partial(submit, llm, job, priority=sampling.get("priority", 0))
    host = SimpleNamespace(
        engine_client=SimpleNamespace(generate=steps, input_processor=llm.input_processor),
        renderer=llm.renderer,
    )
    async for output in BeamSearchOnlineMixin.beam_search(host, prompt, request_id, params, lora):
        if "logprobs" not in sampling:
            for choice in output.outputs:
                choice.logprobs = None
        yield output
