"""Adds a generation's events up to its answer."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from triton_vllm_client._results import Choice, Chunk, Completion, Usage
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


class CountedDelta(Delta, tag=-1):
    """From a model that tells how many tokens it made, but not which."""

    token_count: int = 0


class _Draft:
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.cumulative_logprob: float | None = None
        self.earlier_logprob = 0.0  # the sum at the last hand-over
        self.logprobs: list[TokenLogprobs] | None = None


class Answer:
    def __init__(self, sampling: Mapping[str, Any]) -> None:
        self._sampling = sampling
        self.reset()

    def reset(self) -> None:
        self._drafts = [_Draft() for _ in range(self._sampling.get("n", 1))]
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
        draft = self._drafts[event.index]
        draft.pieces.append(event.text)
        draft.token_ids += event.token_ids
        draft.finish_reason = event.finish_reason
        if (cumulative := event.cumulative_logprob) is not None:
            draft.cumulative_logprob = cumulative = cumulative + draft.earlier_logprob
        if event.logprobs is not None:
            if draft.logprobs is None:
                draft.logprobs = []
            draft.logprobs += event.logprobs
        return Chunk(
            event.index,
            event.text,
            event.token_ids,
            event.finish_reason,
            cumulative,
            event.logprobs,
        )

    def _start(self, event: Started) -> None:
        if self._started is None or not any(draft.pieces for draft in self._drafts):
            self._started = event
        for draft in self._drafts:  # after a hand-over, the new engine's sums start at 0
            draft.earlier_logprob = draft.cumulative_logprob or 0.0

    def usage(self) -> Usage:
        generated = self._token_count + sum(len(draft.token_ids) for draft in self._drafts)
        if self._started is None:
            return Usage(0, generated)
        return Usage(self._started.prompt_tokens, generated, self._started.cached_tokens)

    def completion(self) -> Completion:
        choices = tuple(
            Choice(
                index,
                "".join(draft.pieces),
                draft.token_ids.copy(),
                draft.finish_reason,
                draft.cumulative_logprob,
                None if draft.logprobs is None else draft.logprobs.copy(),
            )
            for index, draft in enumerate(self._drafts)
        )
        prompt_logprobs = None if self._started is None else self._started.prompt_logprobs
        return Completion(choices, self.usage(), prompt_logprobs)

    def is_whole_with(self, unread: Iterable[Event]) -> bool:
        return all(point.finished for point in self.resume_point(unread))

    def resume_point(self, unread: Iterable[Event]) -> list[Resume]:
        points = [
            Resume(draft.token_ids.copy(), sum(map(len, draft.pieces)), bool(draft.finish_reason))
            for draft in self._drafts
        ]
        for event in unread:
            if isinstance(event, Delta):
                point = points[event.index]
                point.token_ids += event.token_ids
                point.text_length += len(event.text)
                point.finished = bool(event.finish_reason)
        return points

    def resume_version(self) -> int | None:
        sampling = self._sampling
        if sampling.get("use_beam_search"):
            return None
        stateless = (
            len(self._drafts) == 1
            and "seed" not in sampling
            and sampling.get("thinking_token_budget", -1) == -1
            and not any(sampling.get(field) for field in _LOOK_BACK)
        )
        return 1 if stateless else 2
