"""The engine's outputs for one prompt of a streamed call: those in its journal, then new ones."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm.outputs import CompletionOutput, RequestOutput

from triton_vllm_server.engine.generation.prompts import EngineInput
from triton_vllm_server.engine.generation.resume import resume
from triton_vllm_server.engine.generation.submit import submit
from triton_vllm_server.engine.http.call import HttpCall
from triton_vllm_server.engine.http.journal import ChoiceOutput, Output
from triton_vllm_server.engine.offload.work import from_the_engine


async def journalled(
    llm: Any,
    call: HttpCall,
    place: int,
    prompt: EngineInput,
    params: Any,
    request_id: str,
    **options: Any,
) -> AsyncGenerator[Any, None]:
    journal = call.journal
    journal.check_prompts(call.prompts)
    if earlier := journal.last_output(place):
        delivered = journal.delivered(place, params.n)
        outputs = resume(llm, call.job, prompt, params, request_id, delivered, **options)
    else:
        outputs = submit(llm, call.job, prompt, params, request_id, **options)
    async with aclosing(journal.replay(place)) as recorded:
        async for entry in recorded:
            yield _from_journal(entry, prompt, request_id)
    async with aclosing(from_the_engine(outputs)) as outputs:
        async for output in outputs:
            if earlier:
                _copy_cache_counts(earlier, output)
            if call.prompts == 1:  # as in most calls, which the lock would only slow
                journal.note(_for_journal(place, output))
                yield output
                continue
            async with journal.turn:
                journal.note(_for_journal(place, output))
                yield output


def _for_journal(place: int, output: Any) -> Output:
    choices = [
        ChoiceOutput(c.index, c.text, c.token_ids, c.finish_reason, c.stop_reason, c.logprobs)
        for c in output.outputs
    ]
    cached, created = output.num_cached_tokens, getattr(output, "num_cache_creation_tokens", None)
    return Output(place, choices, output.finished, cached, created, output.prompt_logprobs)


def _from_journal(entry: Output, prompt: EngineInput, request_id: str) -> Any:
    choices = [
        CompletionOutput(
            index=choice.index,
            text=choice.text,
            token_ids=choice.token_ids,
            cumulative_logprob=None,  # no stream shows it
            logprobs=choice.logprobs,
            finish_reason=choice.finish_reason,
            stop_reason=choice.stop_reason,
        )
        for choice in entry.choices
    ]
    output = RequestOutput(
        request_id=request_id,
        prompt=prompt.get("prompt"),
        prompt_token_ids=prompt["prompt_token_ids"],
        prompt_logprobs=entry.prompt_logprobs,
        outputs=choices,
        finished=entry.finished,
    )
    _copy_cache_counts(entry, output)
    return output


def _copy_cache_counts(entry: Output, output: Any) -> None:
    """Usage tells what the first engine found in its cache."""
    output.num_cached_tokens = entry.cached_tokens
    output.num_cache_creation_tokens = entry.cache_creation_tokens
