"""The one way into the engine, for tensors, the SDK and HTTP alike."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm.sampling_params import RequestOutputKind

from triton_vllm_protocol.errors import InternalError
from triton_vllm_server.engine.generation import limits
from triton_vllm_server.engine.generation.prompts import EngineInput
from triton_vllm_server.engine.interface import Job, engine_stopped


async def submit(
    llm: Any, job: Job, prompt: EngineInput, params: Any, request_id: str, **options: Any
) -> AsyncGenerator[Any, None]:
    """Yield the engine's outputs. Closing the generator frees the work."""
    limits.check_prompt(llm, prompt.get("prompt_token_ids"))
    limits.check_priority(llm, options["priority"])
    limits.check_sampling_params(llm, params)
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
    limits.check_prompt(llm, prompt.get("prompt_token_ids"))
    limits.check_priority(llm, options.get("priority", 0))
    (output,) = [each async for each in llm.encode(prompt=prompt, **options)]
    return output
