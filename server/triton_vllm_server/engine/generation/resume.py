"""Goes on with an answer that broke off elsewhere.

The engine gets the delivered tokens as part of its prompt. Its own text would then miss a stop
string or a character that straddles the break, so the text comes from a second detokenizer, which
has been through the delivered tokens just as the first engine's had.
"""

import contextlib
import copy
from collections.abc import AsyncGenerator
from types import SimpleNamespace
from typing import Any

from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Resume
from triton_vllm_server.engine.generation.prompts import EngineInput
from triton_vllm_server.engine.generation.submit import submit
from triton_vllm_server.engine.interface import Job


async def resumed(
    llm: Any,
    job: Job,
    prompt: EngineInput,
    params: Any,
    request_id: str,
    resume: Resume,
    options: dict[str, Any],
) -> AsyncGenerator[Any, None]:
    original = SimpleNamespace(
        request_id=request_id,
        prompt_token_ids=prompt["prompt_token_ids"],
        prompt_embeds=None,
        sampling_params=params,
    )
    tokenizer = llm.renderer.tokenizer if params.detokenize else None
    text = IncrementalDetokenizer.from_new_request(tokenizer, original)
    text.update(resume.token_ids, False)
    delivered = text.get_next_output_text(finished=False, delta=True)
    if not 0 <= resume.text_length <= len(delivered):
        raise InvalidArgumentError("resume.text_length does not fit resume.token_ids")
    owed = delivered[resume.text_length :]

    longer = {**prompt, "prompt_token_ids": [*prompt["prompt_token_ids"], *resume.token_ids]}
    rest = _remaining(params, len(resume.token_ids))
    async with contextlib.aclosing(
        submit(llm, job, longer, rest, request_id, **options)
    ) as outputs:
        async for output in outputs:
            (choice,) = output.outputs
            _apply_stop_strings(choice, text)
            finished = choice.finish_reason is not None
            choice.text, owed = owed + text.get_next_output_text(finished, delta=True), ""
            yield output
            if finished:
                return


def _remaining(params: Any, delivered: int) -> Any:
    rest = copy.copy(params)
    rest.stop, rest.output_text_buffer_length = [], 0
    rest.output_kind = RequestOutputKind.DELTA
    rest.min_tokens = max(params.min_tokens - delivered, 0)
    if params.max_tokens is not None:
        rest.max_tokens = params.max_tokens - delivered
        if rest.max_tokens < 1:
            raise InvalidArgumentError("resume.token_ids leaves nothing of max_tokens")
    return rest


def _apply_stop_strings(choice: Any, text: Any) -> None:
    """Token by token, so that the count ends at the token that completed the string."""
    for count, token in enumerate(choice.token_ids, start=1):
        is_stop_token = count == len(choice.token_ids) and choice.finish_reason == "stop"
        if text.update([token], is_stop_token):
            choice.finish_reason = "stop"
            choice.token_ids = choice.token_ids[:count]
            choice.logprobs = choice.logprobs and choice.logprobs[:count]
            return
