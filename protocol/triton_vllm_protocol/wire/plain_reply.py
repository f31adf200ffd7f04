"""Turns a plain request's events into the contract's tensors."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from triton_vllm_protocol import tensors as names
from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.events import (
    Accepted,
    Delta,
    Done,
    Event,
    Failed,
    Started,
    TokenLogprobs,
    Used,
)
from triton_vllm_protocol.requests import Generate
from triton_vllm_protocol.wire.plain_request import PlainRequest
from triton_vllm_protocol.wire.ports import Outbox, Tensors

_QUIET_BACKLOG = 16


@dataclass(slots=True)
class _UnsentChoice:
    """What has not been sent yet, and what holds so far."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: str = names.UNFINISHED
    cumulative_logprob: float = 0.0


class PlainResponder:
    """Events come in on the event loop. The outbox's thread makes each response when its turn
    comes. When it is behind, it takes all that has piled up, and so sends fewer messages."""

    def __init__(
        self, outbox: Outbox, key: int, plain: PlainRequest, on_end: Callable[[], None]
    ) -> None:
        self._outbox, self._key, self._plain, self._on_end = outbox, key, plain, on_end
        self._streams = isinstance(plain.request, Generate) and plain.request.stream
        self._events: deque[Started | Delta] = deque()
        self._queued = False
        self._choices: list[_UnsentChoice] = []
        self._prompt_tokens = self._finished_choices = 0
        self._prompt_logprobs: object = None
        self._answer, self._used = Answer(), Used(0, 0, 0)

    @property
    def _width(self) -> int:
        return self._plain.request.sequences  # which is known once the request has been checked

    def emit(self, event: Event) -> None:
        if isinstance(event, Delta):
            self._events.append(event)
            self._finished_choices += bool(event.finish_reason)
            if self._streams:
                self._queue()
        elif isinstance(event, Used):
            self._used = event
        elif isinstance(event, Done | Failed):
            # An abort or a deadline can come between the last token and the engine's own ending.
            is_whole = self._finished_choices and self._finished_choices == self._width
            error = event.error if isinstance(event, Failed) and not is_whole else None
            if error is None:
                self._finish()
            self._outbox.close(self._key, error)
            self._on_end()
        elif not isinstance(event, Accepted) and self._answer.add(event) and type(event) is Started:
            self._events.append(event)

    def _finish(self) -> None:
        answer, used = self._answer, self._used
        if codec := self._plain.codec:
            self._send_whole(codec.whole(answer), used.prompt_tokens, used.completion_tokens)
        elif answer.vectors:
            self._send_whole(msgspec.json.encode(answer.vectors[0].values), answer.prompt_tokens, 0)
        elif self._events:
            self._queue()

    def _queue(self) -> None:
        if self._queued:
            return
        # Several choices' pieces of one step belong in one response.
        if self._streams and self._width == 1 and self._outbox.backlog() < _QUIET_BACKLOG:
            self._outbox.send(self._key, self._next_piece)
        else:
            self._queued = True
            self._outbox.send(self._key, self._all_that_waits)

    def _next_piece(self) -> Tensors | None:
        while self._events:
            event = self._events.popleft()
            if self._absorb(event) and isinstance(event, Delta):
                return self._take_response()
        return None

    def _all_that_waits(self) -> Tensors | None:
        self._queued = False
        has_output = False
        while self._events:
            has_output |= self._absorb(self._events.popleft())
        return self._take_response() if has_output else None

    def _take_response(self) -> Tensors:
        tensors = {name: self._elements(name) for name in self._plain.outputs}
        self._prompt_logprobs = None
        for choice in self._choices:
            choice.text, choice.token_ids = "", []
            choice.logprobs = None if choice.logprobs is None else []
        return tensors

    def _absorb(self, event: Started | Delta) -> bool:
        """Return whether the event is worth a response."""
        if isinstance(event, Started):
            self._prompt_tokens, self._prompt_logprobs = event.prompt_tokens, event.prompt_logprobs
            self._choices = [_UnsentChoice(event.text) for _ in range(self._width)]
            return bool(event.text)
        choice = self._choices[event.index]
        choice.text += event.text
        choice.token_ids += event.token_ids
        if event.logprobs is not None and self._plain.shows_logprobs:
            choice.logprobs = choice.logprobs or []
            choice.logprobs += event.logprobs
        if event.cumulative_logprob is not None:
            choice.cumulative_logprob = event.cumulative_logprob
        if event.finish_reason:
            choice.finish_reason = event.finish_reason
            all_ended = all(each.finish_reason != names.UNFINISHED for each in self._choices)
            if all_ended or names.FINISH_REASON in self._plain.outputs:
                return True
        return bool(event.text) or self._plain.request.sampling.get("detokenize") is False

    def _elements(self, name: str) -> list[Any]:
        choices = self._choices
        match name:
            case names.TEXT_OUTPUT:
                return [choice.text.encode() for choice in choices]
            case names.FINISH_REASON:
                return [choice.finish_reason.encode() for choice in choices]
            case names.CUMULATIVE_LOGPROB:
                return [choice.cumulative_logprob for choice in choices]
            case names.LOGPROBS:
                return [msgspec.json.encode(choice.logprobs) for choice in choices]
            case names.NUM_OUTPUT_TOKENS:
                return [len(choice.token_ids) for choice in choices]
            case names.TOKEN_IDS:
                return [msgspec.json.encode(choice.token_ids) for choice in choices]
            case names.PROMPT_LOGPROBS:
                return [msgspec.json.encode(self._prompt_logprobs)]
            case _:
                return [self._prompt_tokens]

    def _send_whole(self, text: bytes, prompt_tokens: int, output_tokens: int) -> None:
        tensors: Tensors = {
            names.TEXT_OUTPUT: [text],
            names.FINISH_REASON: [b"stop"],
            names.NUM_INPUT_TOKENS: [prompt_tokens],
            names.NUM_OUTPUT_TOKENS: [output_tokens],
        }
        self._outbox.send(
            self._key, {name: tensors[name] for name in self._plain.outputs & set(tensors)}
        )
