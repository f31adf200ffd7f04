"""One choice for the engine's own use: a step of a beam search, or a window of speech."""

from collections.abc import Callable
from typing import Any

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.events import Delta, Output, Started
from triton_vllm_server.engine.core import Core
from triton_vllm_server.engine.generation.choice import WHOLE, Answering, Choice
from triton_vllm_server.engine.generation.logprobs import LogprobReader
from triton_vllm_server.engine.interface import Job


async def complete(
    core: Core,
    job: Job,
    request: Any,
    tokenizer: Any,
    on_text: Callable[[str], object] | None = None,
) -> Delta:
    """Takes what `Core.request` gives."""
    answer, params = Answer(), request.sampling_params

    def take(event: Output) -> None:
        answer.add(event)
        if on_text and isinstance(event, Delta):
            on_text(event.text)

    started = Started(job.id, len(request.prompt_token_ids))
    interval = job.stream_interval if on_text else WHOLE
    await core.run(job, [Choice(Answering(request, tokenizer, take, job.usage, started, interval))])
    whole = answer.choices[0].whole()
    if whole.logprobs:
        whole.logprobs = LogprobReader(tokenizer, params).read(
            0, whole.logprobs, params.num_logprobs
        )
    return whole
