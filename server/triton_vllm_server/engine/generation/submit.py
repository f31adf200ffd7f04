"""The one way into the engine, for tensors, the SDK and HTTP alike."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Final

from vllm.sampling_params import RequestOutputKind

from triton_vllm_protocol.errors import InternalError
from triton_vllm_server.engine.generation.prompts import EngineInput, check_token_ids
from triton_vllm_server.engine.interface import Job, engine_stopped

_TOKEN_LISTS: Final = ("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "logit_bias")


async def submit(
    llm: Any, job: Job, prompt: EngineInput, params: Any, request_id: str, **options: Any
) -> AsyncGenerator[Any, None]:
    """Yield the engine's outputs. Closing the generator frees the work."""
    check_token_ids(llm, "the prompt's token ids", prompt.get("prompt_token_ids"))
    for name in _TOKEN_LISTS:
        check_token_ids(llm, name, getattr(params, name))
    if params.output_kind == RequestOutputKind.DELTA and params.stream_interval is None:
        params.stream_interval = job.stream_interval
    async with aclosing(llm.generate(prompt, params, request_id, **options)) as outputs:
        async for output in outputs:
            for choice in output.outputs:
                if choice.finish_reason == "abort":  # not by us: we close the generator
                    raise engine_stopped("it aborted the request")
                if choice.finish_reason == "error":
                    raise InternalError("the engine failed on this request; see the server's log")
            yield output


async def submit_embedding(llm: Any, prompt: EngineInput, **options: Any) -> Any:
    check_token_ids(llm, "the input's token ids", prompt.get("prompt_token_ids"))
    (output,) = [each async for each in llm.encode(prompt=prompt, **options)]
    return output
