"""Chats in a row, in the shapes that trainers' data sets have.

Such a row ends in the answer that the model is to learn, which is never sent.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Final

from triton_vllm_client.batch.errors import RowError
from triton_vllm_client.batch.reading.records import Record, as_text
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Message
from triton_vllm_protocol.values import brief, parse_json

_ROLES: Final = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("observation", "tool"), "tool"),
}


def _cell(record: Record, name: str) -> Any:
    """CSV holds a list as JSON text."""
    value = record.cell(name)
    is_json = isinstance(value, str) and value.lstrip().startswith("[")
    return parse_json(name, value) if is_json else value


def _turns(name: str, turns: Any) -> list[Message]:
    if not (isinstance(turns, list) and turns and all(type(turn) is dict for turn in turns)):
        raise RowError(f"{name} must be a list of objects, not {brief(turns)}")
    # Parquet gives each message the keys of all the others.
    return [{key: value for key, value in turn.items() if value is not None} for turn in turns]


def _from_openai(record: Record, name: str) -> list[Message]:
    turns = _turns(name, _cell(record, name))
    return _from_sharegpt(record, name) if "from" in turns[0] else turns


def _from_sharegpt(record: Record, name: str) -> list[Message]:
    messages = []
    for turn in _turns(name, _cell(record, name)):
        speaker = turn.get("from") or turn.get("role")
        if not (role := _ROLES.get(str(speaker).lower())):
            raise RowError(f"a turn is from {brief(speaker)}, not from human, gpt or system")
        if (content := turn.get("value", turn.get("content"))) is None:
            raise RowError(f"a turn from {brief(speaker)} has no 'value'")
        messages.append({"role": role, "content": content})
    if not any(message["role"] == "user" for message in messages):
        raise RowError(f"{name} has no human turn")
    return messages


def _from_alpaca(record: Record, name: str) -> list[Message]:
    """As LLaMA-Factory reads it: `input` follows on a new line, and `history` holds pairs."""
    messages = []
    for pair in _cell(record, "history") or ():
        if not (isinstance(pair, list) and len(pair) == 2):
            raise RowError(
                f"history must hold pairs of a question and its answer, not {brief(pair)}"
            )
        messages += [
            {"role": "user", "content": pair[0]},
            {"role": "assistant", "content": pair[1]},
        ]
    parts = (record.cell(column) for column in (name, "input", "context"))
    return [*messages, {"role": "user", "content": "\n".join(map(as_text, filter(None, parts)))}]


_SHAPES: Final[dict[str, Callable[[Record, str], list[Message]]]] = {
    "messages": _from_openai,
    "conversations": _from_sharegpt,
    "conversation": _from_sharegpt,
    "chosen": _from_openai,  # a preference pair, whose prompt is the turns before the answer
    "instruction": _from_alpaca,
}
CHAT_COLUMNS: Final = tuple(_SHAPES)


def chat_of(record: Record) -> list[Message] | None:
    """The row's whole chat, or None if it has a plain prompt."""
    if isinstance(prompt := record.cell("prompt"), list):
        chat = _from_openai(record, "prompt")
    elif prompt is None:
        if not (name := next((n for n in _SHAPES if record.cell(n) not in (None, [])), None)):
            return None
        chat = _SHAPES[name](record, name)
    elif isinstance(messages := _cell(record, "messages"), list) and messages:
        # Many data sets repeat a chat's question as its prompt.
        chat = _from_openai(record, "messages")
        if not any(turn.get("content") == prompt for turn in chat):
            raise RowError("both 'prompt' and 'messages' are given, and differ; keep one")
    else:
        return None
    if isinstance(system := record.cell("system"), str) and chat[0].get("role") != "system":
        return [{"role": "system", "content": system}, *chat]
    return chat


def without_answer(chat: list[Message]) -> list[Message]:
    end = len(chat)
    while end and chat[end - 1].get("role") == "assistant":
        end -= 1
    if not end:
        raise RowError("the chat has only the assistant's turns")
    return chat[:end]


def tools_of(record: Record) -> list[dict[str, Any]]:
    """In OpenAI's form. ShareGPT's data sets leave out the object around each function."""
    if not (tools := _cell(record, "tools")):
        return []
    return [
        t if "function" in t else {"type": "function", "function": t}
        for t in _turns("tools", tools)
    ]


def last_user_text(messages: list[Message]) -> str:
    content = next((m.get("content") for m in reversed(messages) if m.get("role") == "user"), "")
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return "\n".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else ""


def first_with_answer(records: Iterable[Record]) -> Record | None:
    for record in records:
        with suppress(RowError, InvalidArgumentError):
            if (chat := chat_of(record)) and chat[-1].get("role") == "assistant":
                return record
    return None
