"""A model's chat template, reduced to the fixed texts that FastChat puts around messages."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Final

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Message

Render = Callable[[list[Message], bool], Awaitable[str]]
"""Applies the model's template to messages, with or without the generation prompt."""

NO_COLON_TWO: Final = 5
"""FastChat's separator style that adds no text of its own."""

_MARKS: Final = {"system": "Qzx7Systemxzq", "user": "Qzx7Userxzq", "assistant": "Qzx7Answerxzq"}


@dataclass(frozen=True)
class ChatLayout:
    """A prompt is `opening`, the system message, `to_first_user`, and then the turns, each
    followed by `to_assistant` or `to_user`."""

    opening: str
    default_system: str
    to_first_user: str
    to_assistant: str
    to_user: str
    user_end: str  # the part of `to_assistant` that closes a turn
    assistant_end: str  # likewise of `to_user`
    stop_token_id: int | None = None  # a special token never shows in text, so only its id can stop

    @property
    def stop(self) -> str:
        return self.assistant_end.strip() or self.to_user.rstrip()

    def conversation(self, name: str) -> dict[str, Any]:
        """The fields of FastChat's `Conversation`."""
        user = _shared_ending(self.to_first_user, self.to_user.removeprefix(self.assistant_end))
        return {
            "name": name,
            "system_template": _escaped(self.opening)
            + "{system_message}"
            + _escaped(self.to_first_user.removesuffix(user)),
            "system_message": self.default_system,
            "roles": [user, self.to_assistant.removeprefix(self.user_end)],
            "messages": [],
            "offset": 0,
            "sep_style": NO_COLON_TWO,
            "sep": self.user_end,
            "sep2": self.to_user.removesuffix(user),
            "stop_str": self.stop or None,
            "stop_token_ids": None if self.stop_token_id is None else [self.stop_token_id],
        }

    def read(self, prompt: str) -> list[Message] | None:
        """The messages from which FastChat built this prompt, or None for any other text.

        Fixed texts cannot leave out an empty system turn, or know that the tokenizer adds a BOS
        too. Given the messages back, the model's own template gets every such detail right.
        """
        if not (self.to_assistant and self.to_user and prompt.startswith(self.opening)):
            return None
        messages: list[Message] = []
        rest = prompt.removeprefix(self.opening)
        if self.to_first_user:
            system, found, rest = rest.partition(self.to_first_user)
            if not found:
                return None
            if system != self.default_system:
                messages.append({"role": "system", "content": system})
        if not rest.endswith(self.to_assistant):
            return None
        *earlier, question = rest.removesuffix(self.to_assistant).split(self.to_user)
        for exchange in earlier:
            asked, found, answered = exchange.partition(self.to_assistant)
            if not found:
                return None
            messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": answered})
        return [*messages, {"role": "user", "content": question}]


async def derive_layout(render: Render) -> ChatLayout:
    """Render a few probe conversations and keep what lies between their messages."""

    async def probe(*roles: str, answer: bool = True) -> list[str]:
        marks = [_MARKS[role] for role in roles]
        messages = [{"role": role, "content": _MARKS[role]} for role in roles]
        parts = re.split(f"({'|'.join(_MARKS.values())})", await render(messages, answer))
        if parts[1::2] != marks:
            raise InvalidArgumentError(
                "the model's chat template drops or reorders messages; use --conv-template"
            )
        return parts[::2]

    lead, to_assistant = await probe("user")
    user_end = (await probe("user", answer=False))[-1]
    assistant_end = (await probe("user", "assistant", answer=False))[-1]
    to_user = (await probe("user", "assistant", "user"))[2]
    try:
        opening, to_first_user, _ = await probe("system", "user")
    except InvalidArgumentError:  # the template has no place for a system message
        opening, to_first_user = lead, ""
    default = re.fullmatch(f"{re.escape(opening)}(.*){re.escape(to_first_user)}", lead, re.DOTALL)
    return ChatLayout(
        opening,
        default[1] if default else "",
        to_first_user,
        to_assistant,
        to_user,
        _shared_start(user_end, to_assistant),
        _shared_start(assistant_end, to_user),
    )


def _shared_start(one: str, other: str) -> str:
    while not other.startswith(one):
        one = one[:-1]
    return one


def _shared_ending(one: str, other: str) -> str:
    return _shared_start(one[::-1], other[::-1])[::-1]


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
