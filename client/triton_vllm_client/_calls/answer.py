"""Adds a generation's events up to its answer."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from msgspec import Struct

from triton_vllm_client._request import ResumePoint
from triton_vllm_client._results import Choice, Chunk, Completion, Usage
from triton_vllm_client._transport.base import CountedDelta
from triton_vllm_protocol.events import Delta, Event, Started, TokenLogprobs
from triton_vllm_protocol.requests import Resume

_LOOK_BACK: Final = (
    "structured_outputs",
    "presence_penalty",
    "frequency_penalty",
    "bad_words",
    "repetition_detection",
)
"""These keep state about the generated tokens, which a version 1 server joins to the prompt.
`repetition_penalty` is not among them, since vLLM applies it to the prompt as well."""


class _PartialChoice(Struct):
    pieces: list[str] = []
    token_ids: list[int] = []
    finish_reason: str | None = None
    cumulative_logprob: float | None = None
    earlier_logprob: float = 0.0  # the sum at the last hand-over
    logprobs: list[TokenLogprobs] | None = None


class Answer:
    def __init__(self, sampling: Mapping[str, Any]) -> None:
        self._sampling = sampling
        self.reset()

    def reset(self) -> None:
        self._choices = [_PartialChoice() for _ in range(self._sampling.get("n", 1))]
        self._started: Started | None = None
        self._token_count = 0

    def add(self, event: Event) -> Chunk | None:
        """Take the next event, and return the chunk that it holds, if any. Runs once a token."""
        if type(event) is not Delta:
            if not isinstance(event, CountedDelta):
                if isinstance(event, Started):
                    self._start(event)
                return None
            self._token_count += event.token_count
        choice = self._choices[event.index]
        choice.pieces.append(event.text)
        choice.token_ids += event.token_ids
        choice.finish_reason = event.finish_reason
        if (cumulative := event.cumulative_logprob) is not None:
            choice.cumulative_logprob = cumulative = cumulative + choice.earlier_logprob
        if event.logprobs is not None:
            if choice.logprobs is None:
                choice.logprobs = []
            choice.logprobs += event.logprobs
        return Chunk(
            event.index,
            event.text,
            event.token_ids,
            event.finish_reason,
            cumulative,
            event.logprobs,
        )

    def end(self) -> None:
        """Called once all events of a request that succeeded have been added."""

    def _start(self, event: Started) -> None:
        if self._started is None or not any(choice.pieces for choice in self._choices):
            self._started = event
        for choice in self._choices:  # after a hand-over, the new engine's sums start at 0
            choice.earlier_logprob = choice.cumulative_logprob or 0.0

    def usage(self) -> Usage:
        generated = self._token_count + sum(len(choice.token_ids) for choice in self._choices)
        if self._started is None:
            return Usage(0, generated)
        return Usage(self._started.prompt_tokens, generated, self._started.cached_tokens)

    def completion(self) -> Completion:
        choices = tuple(
            Choice(
                index,
                "".join(choice.pieces),
                choice.token_ids.copy(),
                choice.finish_reason,
                choice.cumulative_logprob,
                None if choice.logprobs is None else choice.logprobs.copy(),
            )
            for index, choice in enumerate(self._choices)
        )
        prompt_logprobs = None if self._started is None else self._started.prompt_logprobs
        return Completion(choices, self.usage(), prompt_logprobs)

    def resume_point(self, unread: Iterable[Event]) -> ResumePoint:
        points = [
            Resume(
                choice.token_ids.copy(), sum(map(len, choice.pieces)), bool(choice.finish_reason)
            )
            for choice in self._choices
        ]
        for event in unread:
            if isinstance(event, Delta):
                point = points[event.index]
                point.token_ids += event.token_ids
                point.text_length += len(event.text)
                point.finished = bool(event.finish_reason)
        sampling = self._sampling
        stateless = (
            len(points) == 1
            and "seed" not in sampling
            and sampling.get("thinking_token_budget", -1) == -1
            and not any(sampling.get(field) for field in _LOOK_BACK)
        )
        return ResumePoint(
            size=sum(len(point.token_ids) for point in points),
            complete=all(point.finished for point in points),
            resume=None if sampling.get("use_beam_search") else points,
            version=1 if stateless else 2,
        )
