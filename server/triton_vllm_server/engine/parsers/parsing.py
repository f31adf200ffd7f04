"""vLLM's parser of one choice, which tells reasoning and tool calls from text."""

import secrets
from collections.abc import Sequence
from typing import Any

from triton_vllm_protocol.events import CallPiece, Delta


class Parsing:
    def __init__(self, parser: Any, chat: Any, prompt_ids: list[int]) -> None:
        """`chat` is vLLM's request, as its renderer has left it."""
        self._parser, self._chat, self._prompt_ids = parser, chat, prompt_ids
        self._named: set[int] = set()  # the calls that have begun

    def read(self, text: str, tokens: list[int], is_last: bool) -> tuple[str, str, list[CallPiece]]:
        """The reasoning, text and calls that these add."""
        said = self._parser.parse_delta(
            text, tokens, self._chat, prompt_token_ids=self._prompt_ids, finished=is_last
        )
        if said is None:
            return "", "", []
        calls = [(each.index, each.id, each.function) for each in said.tool_calls if each.function]
        return said.reasoning or "", said.content or "", self._pieces(calls) if calls else []

    def finish(self, delta: Delta, token_ids: Sequence[int], *, is_whole: bool) -> None:
        """Complete a choice's last delta. If that `is_whole`, it has yet to be parsed."""
        parser, chat = self._parser, self._chat
        if is_whole:
            if hasattr(parser, "set_prompt_token_ids"):
                parser.set_prompt_token_ids(self._prompt_ids)
            reasoning, text, calls = parser.parse(
                delta.text, chat, enable_auto_tools=True, model_output_token_ids=token_ids
            )
            delta.reasoning, delta.text = (chat.include_reasoning and reasoning) or "", text or ""
            delta.calls = self._pieces([(at, each.id, each) for at, each in enumerate(calls or ())])
        delta.reasoning_tokens = parser.count_reasoning_tokens(token_ids)
        # As OpenAI has it, a call that was asked for by name ends in "stop".
        if self._named and delta.finish_reason == "stop" and isinstance(chat.tool_choice, str):
            delta.finish_reason = "tool_calls"

    def _pieces(self, calls: list[tuple[int, str | None, Any]]) -> list[CallPiece]:
        pieces = []
        for index, id, function in calls:
            if self._chat.tool_choice == "none" or (index and not self._chat.parallel_tool_calls):
                continue
            pieces.append(piece := CallPiece(index, function.arguments or ""))
            if index not in self._named:
                self._named.add(index)
                piece.id, piece.name = id or f"call_{secrets.token_hex(12)}", function.name or ""
        return pieces
