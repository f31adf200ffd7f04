"""Goes on with an answer that broke off elsewhere, by one engine request for each open choice.

If the sampler keeps no state about the answer, the delivered tokens join the prompt. Otherwise the
engine is forced to sample them again, which is slower but rebuilds any state.

The engine's own text would miss a stop string or a character that straddles the break. So the text
comes from a second detokenizer, which has been through the delivered tokens as the first had.
"""

import copy
from collections.abc import AsyncGenerator
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

from vllm.sampling_params import RequestOutputKind, SamplingType
from vllm.utils.async_utils import merge_async_iterators
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from triton_vllm_protocol.errors import FailedPreconditionError, InvalidArgumentError
from triton_vllm_protocol.requests import Resume
from triton_vllm_server.engine.generation.limits import check_token_ids
from triton_vllm_server.engine.generation.prompts import EngineInput
from triton_vllm_server.engine.generation.submit import submit
from triton_vllm_server.engine.interface import Job, JobUsage
from triton_vllm_server.engine.scheduling.scheduler import FORCED_TOKENS, can_force_tokens


def resume(
    llm: Any,
    job: Job,
    prompt: EngineInput,
    params: Any,
    request_id: str,
    delivered: list[Resume],
    **options: Any,
) -> AsyncGenerator[Any, None]:
    """Like `submit`, but yields only what is new. `delivered` is checked at once."""
    _check(llm, prompt, params, delivered)
    choices = []
    for index, before in enumerate(delivered):
        if not before.finished:
            choice = _Choice(llm, prompt, params, index, before)
            outputs = submit(llm, job, *choice.request(), f"{index}_{request_id}", **options)
            choices.append(choice.follow(outputs, job.usage))
    return _merged(choices)


def _check(llm: Any, prompt: EngineInput, params: Any, delivered: list[Resume]) -> None:
    if len(delivered) != params.n:
        raise InvalidArgumentError(f"resume has {len(delivered)} choices, where n is {params.n}")
    room = llm.model_config.max_model_len - len(prompt["prompt_token_ids"])
    room = min(room, params.max_tokens or room)
    for choice in delivered:
        if len(choice.token_ids) + (not choice.finished) > room:
            raise InvalidArgumentError(
                f"resume.token_ids has {len(choice.token_ids)} tokens, which leaves nothing "
                f"of the {room} that max_tokens and the context allow"
            )
        check_token_ids(llm, "resume.token_ids", choice.token_ids)


def _keeps_state(params: Any) -> bool:
    """`repetition_penalty` does not: it treats the prompt and the answer alike."""
    return bool(
        params.sampling_type == SamplingType.RANDOM_SEED
        or params.presence_penalty
        or params.frequency_penalty
        or params.bad_words
        or params.structured_outputs
        or params.repetition_detection
        or params.thinking_token_budget is not None
    )


class _Choice:
    def __init__(
        self, llm: Any, prompt: EngineInput, params: Any, index: int, before: Resume
    ) -> None:
        self._prompt = prompt
        self._params = params
        self._index = index
        self._delivered = before.token_ids
        self._forced = before.token_ids if _keeps_state(params) else []
        if self._forced and not can_force_tokens(llm.vllm_config):
            raise FailedPreconditionError(
                "an answer with a seed, penalties, bad_words or a structure cannot be continued "
                "by a model with speculative_config or scheduler_cls"
            )
        original = SimpleNamespace(
            request_id=f"resumed-{index}",
            prompt_token_ids=prompt["prompt_token_ids"],
            prompt_embeds=None,
            sampling_params=params,
        )
        tokenizer = llm.renderer.tokenizer if params.detokenize else None
        self._text = IncrementalDetokenizer.from_new_request(tokenizer, original)
        self._text.update(before.token_ids, False)
        text = self._text.get_next_output_text(finished=False, delta=True)
        if not 0 <= before.text_length <= len(text):
            raise InvalidArgumentError("resume.text_length does not fit resume.token_ids")
        self._owed = text[before.text_length :]
        self._logprob = 0.0

    def request(self) -> tuple[EngineInput, Any]:
        prompt, params = self._prompt, copy.copy(self._params)
        params.n, params.output_kind = 1, RequestOutputKind.DELTA
        params.stop, params.output_text_buffer_length = [], 0
        if params.seed is not None:
            params.seed += self._index  # as vLLM seeds the choices of one request
        if self._forced:
            params.extra_args = {**(params.extra_args or {}), FORCED_TOKENS: self._forced}
            return prompt, params
        params.min_tokens = max(params.min_tokens - len(self._delivered), 0)
        if params.max_tokens is not None:
            params.max_tokens -= len(self._delivered)
        return {**prompt, "prompt_token_ids": prompt["prompt_token_ids"] + self._delivered}, params

    async def follow(
        self, outputs: AsyncGenerator[Any, None], usage: JobUsage
    ) -> AsyncGenerator[Any, None]:
        """Make the engine's outputs those that the original request would have had. What it
        repeats was counted the first time, and is taken out of `usage`."""
        is_first = True
        prompt_ids, scores, skipped = self._prompt["prompt_token_ids"], None, 0
        async with aclosing(outputs):
            async for output in outputs:
                (choice,) = output.outputs
                if is_first:
                    is_first = False
                    usage.prompt_tokens -= len(output.prompt_token_ids)
                scores = output.prompt_logprobs or scores
                if skipped < len(self._forced):
                    skipped += (forced := self._skip_forced(choice, skipped))
                    usage.output_tokens -= forced
                    if not choice.token_ids:
                        continue
                self._rewrite(choice)
                output.prompt_token_ids = prompt_ids
                output.prompt_logprobs, scores = scores and scores[: len(prompt_ids)], None
                output.num_cached_tokens = min(output.num_cached_tokens or 0, len(prompt_ids))
                yield output
                if choice.finish_reason:
                    return

    def _skip_forced(self, choice: Any, start: int) -> int:
        expected = self._forced[start : start + len(choice.token_ids)]
        count = len(expected)
        ends_early = choice.finish_reason and count == len(choice.token_ids)
        if ends_early or list(choice.token_ids[:count]) != expected:
            raise FailedPreconditionError("this model cannot have given the tokens in resume")
        _keep(choice, slice(count, None))
        return count

    def _rewrite(self, choice: Any) -> None:
        # Token by token, so that the count ends at the token that completed a stop string.
        for count, token in enumerate(choice.token_ids, start=1):
            is_stop_token = count == len(choice.token_ids) and choice.finish_reason == "stop"
            if stop := self._text.update([token], is_stop_token):
                choice.finish_reason, choice.stop_reason = "stop", stop
                _keep(choice, slice(count))
                break
        text = self._text.get_next_output_text(choice.finish_reason is not None, delta=True)
        choice.index, choice.text, self._owed = self._index, self._owed + text, ""
        if choice.logprobs:
            chosen = zip(choice.token_ids, choice.logprobs, strict=True)
            self._logprob += sum(position[token].logprob for token, position in chosen)
            choice.cumulative_logprob = self._logprob


def _keep(choice: Any, part: slice) -> None:
    choice.token_ids = choice.token_ids[part]
    choice.logprobs = choice.logprobs and choice.logprobs[part]


async def _merged(choices: list[AsyncGenerator[Any, None]]) -> AsyncGenerator[Any, None]:
    unfinished = len(choices)
    async with aclosing(merge_async_iterators(*choices)) as outputs:
        async for _, output in outputs:
            unfinished -= output.outputs[0].finish_reason is not None
            output.finished = not unfinished
            yield output
