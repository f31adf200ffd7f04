"""Turns the tokens of one choice into its deltas: text, stop strings, reasoning and calls."""

import asyncio
import copy
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Final

from vllm.sampling_params import SamplingType
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.errors import FailedPreconditionError
from triton_vllm_protocol.events import Delta, Output, Started
from triton_vllm_protocol.requests import Resume
from triton_vllm_protocol.wire.jobs import Job, JobUsage
from triton_vllm_server.engine.core import Core, Sequence
from triton_vllm_server.engine.generation.logprobs import LogprobReader
from triton_vllm_server.engine.parsers.parsing import Parsing
from triton_vllm_server.engine.scheduling.masks import FORCED_TOKENS

WHOLE: Final = 1 << 31
"""The interval of an answer that is not streamed."""
_CONTEXT_TOKENS: Final = 256  # of the prompt, from which the detokenizer starts
_REPLAYED_AT_ONCE: Final = 64


@dataclass(slots=True)
class Answering:
    """What the choices of one prompt share. Logprobs are emitted as vLLM's arrays."""

    request: Any  # the core's
    tokenizer: Any
    emit: Callable[[Output], None]
    usage: JobUsage
    started: Started | None  # until it has been emitted
    interval: int = WHOLE  # tokens a delta
    is_resumed: bool = False  # so its tokens have been counted


def keeps_state(params: Any) -> bool:
    """Whether the sampler looks back at the answer. `repetition_penalty` takes it for prompt."""
    return bool(
        params.sampling_type == SamplingType.RANDOM_SEED
        or params.presence_penalty
        or params.frequency_penalty
        or params.bad_words
        or params.structured_outputs
        or params.repetition_detection
        or params.thinking_token_budget is not None
    )


class Choice(Sequence):
    def __init__(
        self, shared: Answering, index: int = 0, offset: int = 0, parsing: Parsing | None = None
    ) -> None:
        """`offset` is its place among its prompt's choices."""
        super().__init__(shared.request)
        self._params = self.request.sampling_params = copy.copy(shared.request.sampling_params)
        if self._params.seed is not None:
            self._params.seed += offset  # as vLLM seeds the choices of one request
        self._shared, self._parsing = shared, parsing
        self._parses_along = parsing is not None and shared.interval < WHOLE
        self._delta = Delta(shared.started.id if shared.started else 0, index, "", [])
        self._due = 1 if shared.interval < WHOLE else WHOLE  # the first token leaves at once
        self._unrepeated: list[int] = []  # last first
        self._logprob = 0.0
        context = SimpleNamespace(
            request_id=f"choice {index}",
            prompt_token_ids=self.request.prompt_token_ids[-_CONTEXT_TOKENS:],
            prompt_embeds=None,
            sampling_params=self._params,
        )
        tokenizer = shared.tokenizer if self._params.detokenize else None
        self._text = IncrementalDetokenizer.from_new_request(tokenizer, context)

    async def go_on_from(self, before: Resume) -> None:
        """Read the delivered tokens again, which brings the detokenizer and the parsers to where
        the last engine's were. The tokens then join the prompt, unless the sampler keeps state:
        it is made to sample them again, which is slower but rebuilds any state."""
        delivered, params = before.token_ids, self._params
        for place, token in enumerate(delivered, start=1):
            self._text.update([token], False)
            if self._parsing and self._parses_along:
                self._parsing.read(self._text.get_next_output_text(False, True), [token], False)
            if place % _REPLAYED_AT_ONCE == 0:
                await asyncio.sleep(0)
        self._text.get_next_output_text(False, True)
        self._logprob = before.cumulative_logprob
        if keeps_state(params):
            params.extra_args = {**(params.extra_args or {}), FORCED_TOKENS: delivered}
            self._unrepeated = delivered[::-1]
        else:
            params.min_tokens = max(params.min_tokens - len(delivered), 0)
            params.max_tokens -= len(delivered)
            self.request.prompt_token_ids = self.request.prompt_token_ids + delivered

    def take(self, output: Any, logprobs: Any) -> str | None:
        """Token by token, so that what is said does not depend on how the tokens came."""
        shared, tokens = self._shared, output.new_token_ids
        if shared.started:
            self._start(shared.started, output)
        ending = None if output.finish_reason is None else str(output.finish_reason)
        for place, token in enumerate(tokens):
            reason = ending if ending and place == len(tokens) - 1 else None
            if self._unrepeated:
                if token != self._unrepeated.pop() or reason:
                    raise FailedPreconditionError(
                        "this model cannot have given the tokens in resume"
                    )
                continue
            shared.usage.output_tokens += 1
            if stop := self._text.update([token], reason == "stop"):
                reason = "stop"
            if self._parses_along:
                self._parse([token], reason)
            self._delta.token_ids.append(token)
            if logprobs is not None and self._params.num_logprobs is not None:
                self._keep_logprobs(logprobs, place)
            if reason:
                return self._finish(reason, stop or output.stop_reason)
            if len(self._delta.token_ids) >= self._due:
                self._send()
        if ending:  # with no token
            if self._parses_along:
                self._parse([], ending)
            return self._finish(ending, output.stop_reason)
        return None

    def _start(self, started: Started, output: Any) -> None:
        shared = self._shared
        if output.prefill_stats:
            cached = output.prefill_stats.num_cached_tokens
            started.cached_tokens = min(cached, started.prompt_tokens)
        started.prompt_logprobs, shared.started = output.new_prompt_logprobs_tensors, None
        shared.usage.prompt_tokens += 0 if shared.is_resumed else started.prompt_tokens
        shared.emit(started)

    def _parse(self, tokens: list[int], reason: str | None) -> None:
        assert self._parsing
        text = self._text.get_next_output_text(reason is not None, True)
        reasoning, text, calls = self._parsing.read(text, tokens, reason is not None)
        if (self._delta.calls and (text or reasoning)) or (self._delta.text and reasoning):
            self._send()  # or they would be read out of order
        delta = self._delta
        delta.reasoning += reasoning
        delta.text += text
        if calls:
            delta.calls = (delta.calls or []) + calls

    def _keep_logprobs(self, arrays: Any, place: int) -> None:
        if self._delta.logprobs is None:
            self._delta.logprobs = []
        row: Any = [each[place] for each in arrays[:3]]
        self._delta.logprobs.append(row)
        self._delta.cumulative_logprob = self._logprob = self._logprob + float(row[1][0])

    def _finish(self, reason: str, stop_reason: int | str | None) -> str:
        delta = self._delta
        delta.finish_reason, delta.stop_reason = reason, stop_reason
        if not self._parses_along:
            delta.text = self._text.get_next_output_text(True, True)
        if self._parsing:
            tokens = self._text.output_token_ids
            self._parsing.finish(delta, tokens, is_whole=not self._parses_along)
        self._shared.usage.finish_reason = reason
        self._shared.emit(delta)
        return reason

    def _send(self) -> None:
        delta, self._due = self._delta, self._shared.interval
        if not self._parses_along:
            delta.text = self._text.get_next_output_text(False, True)
        self._delta = Delta(delta.id, delta.index, "", [])
        self._shared.emit(delta)


async def complete(
    core: Core,
    job: Job,
    request: Any,
    tokenizer: Any,
    on_text: Callable[[str], object] | None = None,
) -> Delta:
    """One choice for the engine's own use, such as a step of a beam search."""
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
        reader = LogprobReader(tokenizer, params)
        whole.logprobs = reader.read(0, whole.logprobs, params.num_logprobs)
    return whole
