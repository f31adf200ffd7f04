"""Chats in a row: OpenAI's `messages`, and ShareGPT's `conversations`."""

from typing import Any, Final

from triton_vllm_client.batch.errors import RowError
from triton_vllm_client.batch.reading.records import Record
from triton_vllm_protocol.requests import Message
from triton_vllm_protocol.values import brief, parse_json

SHAREGPT: Final = "conversations"
_ROLES: Final = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("observation", "tool"), "tool"),
}


def chat_cell(record: Record, name: str) -> Any:
    value = record.cell(name)
    is_json = isinstance(value, str) and value.lstrip().startswith("[")
    return parse_json(name, value) if is_json else value


def from_sharegpt(turns: Any) -> list[Message]:
    """Without the answer at the end, which is for the model to give."""
    _check_turns(SHAREGPT, turns)
    messages = []
    for turn in turns:
        speaker = turn.get("from") or turn.get("role")
        if not (role := _ROLES.get(str(speaker).lower())):
            raise RowError(f"a turn is from {brief(speaker)}, not from human, gpt or system")
        if (content := turn.get("value", turn.get("content"))) is None:
            raise RowError(f"a turn from {brief(speaker)} has no 'value'")
        messages.append({"role": role, "content": content})
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" for message in messages):
        raise RowError(f"{SHAREGPT} has no human turn")
    return messages


def last_user_text(messages: Any) -> str:
    _check_turns("messages", messages)
    content = next((m.get("content") for m in reversed(messages) if m.get("role") == "user"), "")
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return "\n".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""


def _check_turns(name: str, turns: Any) -> None:
    if not (isinstance(turns, list) and turns and all(type(turn) is dict for turn in turns)):
        raise RowError(f"{name} must be a list of objects, not {brief(turns)}")
