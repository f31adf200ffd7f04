"""Adds a request's events up."""

from collections import defaultdict
from typing import Final

from msgspec import Struct, field
from msgspec.structs import replace

from triton_vllm_protocol.events import (
    CallPiece,
    Delta,
    Output,
    Scores,
    Started,
    TokenLogprobs,
    Tokens,
    Transcribed,
    Vector,
)
from triton_vllm_protocol.requests import Resume

_NOTHING: Final = Delta(0, 0, "", [])


class ChoiceSoFar(Struct):
    last: Delta = field(default_factory=lambda: _NOTHING)
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[CallPiece] = []
    token_ids: list[int] = []
    logprobs: list[TokenLogprobs] = []

    def whole(self) -> Delta:
        """All of it as one delta, with one piece for each call."""
        calls = defaultdict[int, list[CallPiece]](list)
        for piece in self.calls:
            calls[piece.index].append(piece)
        return replace(
            self.last,
            text="".join(self.texts),
            reasoning="".join(self.thoughts),
            calls=[
                replace(pieces[0], arguments="".join(each.arguments for each in pieces))
                for pieces in calls.values()
            ],
            token_ids=self.token_ids.copy(),
            logprobs=self.logprobs.copy() or self.last.logprobs,
        )

    def resume_point(self) -> Resume:
        last = self.last
        return Resume(self.token_ids, bool(last.finish_reason), last.cumulative_logprob or 0.0)


class Answer:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.prompts: dict[int, Started] = {}
        self.choices = defaultdict[int, ChoiceSoFar](ChoiceSoFar)
        self.vectors: dict[int, Vector] = {}
        self.tokens: list[Tokens] = []
        self.transcript = Transcribed(0, "", None, 0.0)
        self.prompt_tokens = self.cached_tokens = self.completion_tokens = 0
        self._scores: dict[int, list[TokenLogprobs | None]] = {}

    def add(self, event: Output) -> bool:
        """False for an event that only prepares another, or repeats one after a hand-over."""
        if type(event) is Delta:  # once a token
            choice = self.choices[event.index]
            choice.last = event
            choice.texts.append(event.text)
            choice.token_ids += event.token_ids
            self.completion_tokens += len(event.token_ids) or event.token_count
            if event.reasoning:
                choice.thoughts.append(event.reasoning)
            if event.calls:
                choice.calls += event.calls
            if event.logprobs:
                choice.logprobs += event.logprobs
        elif type(event) is Started:
            if self.prompts.setdefault(event.index, event) is not event:
                return False
            event.prompt_logprobs = self._scores.pop(event.index, event.prompt_logprobs)
            self.prompt_tokens += event.prompt_tokens
            self.cached_tokens += event.cached_tokens
        elif type(event) is Scores:
            self._scores.setdefault(event.index, [])[event.start :] = event.positions
            return False
        elif type(event) is Vector:
            self.vectors[event.index] = event
            self.prompt_tokens += event.prompt_tokens
        elif type(event) is Tokens:
            self.tokens.append(event)
        elif type(event) is Transcribed:
            self.transcript = event
        return True

    def whole_choices(self) -> list[Delta]:
        return [self.choices[index].whole() for index in sorted(self.choices)]

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.last.reasoning_tokens for choice in self.choices.values())

    @property
    def token_ids(self) -> list[int]:
        return [token for part in self.tokens for token in part.token_ids]


def reply_size(event: Output) -> int:
    """About how many bytes of JSON the event comes to."""
    if type(event) is Delta:
        return 200 + len(event.text) + _logprobs_size(event.logprobs)
    if type(event) is Started:
        return len(event.text) + _logprobs_size(event.prompt_logprobs)
    if type(event) is Vector:
        return 5 * len(event.data)
    return 8 * len(event.token_ids) if type(event) is Tokens else 0


def _logprobs_size(positions: list[TokenLogprobs] | list[TokenLogprobs | None] | None) -> int:
    return 80 * len(positions) * len(positions[-1] or ()) if positions else 0
