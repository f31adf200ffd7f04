"""Adds the chat route's reply up to an answer, with its tool calls and reasoning."""

from collections.abc import Iterable
from typing import Final

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from triton_vllm_client._calls.answer import Answer
from triton_vllm_client._calls.relay import Checkpoints
from triton_vllm_client._request import ResumePoint
from triton_vllm_client._results import Chunk, Completion, ToolCall
from triton_vllm_protocol.events import Delta, Event, HttpBody, HttpHead, Started
from triton_vllm_protocol.http_errors import read_refusal


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _CallPiece(Struct):
    function: _Function | None = None
    id: str | None = None
    index: int | None = None  # only in a stream


class _Said(Struct):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_CallPiece] | None = None


class _ChatChoice(Struct):
    index: int
    delta: _Said | None = None
    message: _Said | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Reply(Struct):
    """A whole one, or one event of a stream."""

    choices: list[_ChatChoice]
    prompt_token_ids: list[int] | None = None


_decode: Final = msgspec.json.Decoder(_Reply).decode


class ChatAnswer(Answer):
    def reset(self) -> None:
        super().reset()
        self._checkpoints = Checkpoints()
        self._head: HttpHead | None = None
        self._whole = b""
        self._reasoning = ["" for _ in self._choices]
        self._calls: list[dict[int, ToolCall]] = [{} for _ in self._choices]

    def add(self, event: Event) -> Chunk | None:
        if isinstance(event, HttpHead):
            self._head = event
        elif isinstance(event, HttpBody) and self._head:
            if not self._head.content_type.startswith("text/event-stream"):
                self._whole += event.data
                return None
            self._checkpoints.add(event.checkpoint)
            data = event.data.removeprefix(b"data: ")  # one event, of one choice
            return self._take(_decode(data)) if data.startswith(b"{") else None
        return None

    def end(self) -> None:
        if self._head and self._head.status >= 400:
            raise read_refusal(self._whole)
        if self._whole:
            self._take(_decode(self._whole))

    def completion(self) -> Completion:
        whole = super().completion()
        choices = (
            replace(choice, reasoning=reasoning, tool_calls=tuple(calls.values()))
            for choice, reasoning, calls in zip(
                whole.choices, self._reasoning, self._calls, strict=True
            )
        )
        return replace(whole, choices=tuple(choices))

    def resume_point(self, unread: Iterable[Event]) -> ResumePoint:
        return self._checkpoints.resume_point(unread)

    def _take(self, reply: _Reply) -> Chunk | None:
        if reply.prompt_token_ids:
            super().add(Started(0, len(reply.prompt_token_ids)))
        chunks = [self._take_choice(choice) for choice in reply.choices]
        return chunks[-1] if chunks else None

    def _take_choice(self, choice: _ChatChoice) -> Chunk | None:
        said, calls = choice.delta or choice.message or _Said(), self._calls[choice.index]
        self._reasoning[choice.index] += said.reasoning or ""
        for place, piece in enumerate(said.tool_calls or ()):
            key, new = place if piece.index is None else piece.index, piece.function or _Function()
            old = calls.get(key, ToolCall("", "", ""))
            arguments = old.arguments + (new.arguments or "")
            calls[key] = ToolCall(old.id or piece.id or "", old.name or new.name or "", arguments)
        text, ids, reason = said.content or "", choice.token_ids or [], choice.finish_reason
        if not (text or ids or reason or said.reasoning):
            return None
        super().add(Delta(0, choice.index, text, ids, reason))
        finished = tuple(calls.values()) if reason else ()
        return Chunk(
            choice.index, text, ids, reason, reasoning=said.reasoning or "", tool_calls=finished
        )
