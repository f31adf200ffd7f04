"""For a model whose markup for calls is not known: it is told of ours, and held to it."""

import functools
import json
from typing import Any, Final

import msgspec
from transformers.utils.chat_template_utils import render_jinja_template

from triton_vllm_protocol.requests import Message, Tool

GENERIC: Final = "generic"
"""Our name for vLLM's parser of Hermes' markup, which models take up most readily."""
PARSER: Final = ("vllm.tool_parsers.hermes_tool_parser", "Hermes2ProToolParser")
_ROLE: Final = "You are a helpful assistant."
_HOW_TO_CALL: Final = (
    "To call a tool, answer with its name and its arguments, exactly in this form:\n"
    '<tool_call>{"name": "TOOL", "arguments": {...}}</tool_call>\n'
    "If no tool is needed, answer as usual."
)


def with_tools_told(messages: list[Message], tools: list[Tool], template: object) -> list[Message]:
    """Small models heed a system message far better, but not every template takes one."""
    told = _HOW_TO_CALL
    if "tools" not in str(template):
        listed = (
            _json(msgspec.to_builtins(Tool(t.name, t.description, t.parameters))) for t in tools
        )
        told = "\n".join(["You have these tools:", *listed, told])
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": _joined(first["content"], told)}, *rest]
    if _shows_system_messages(str(template)):
        return [{"role": "system", "content": _joined(_ROLE, told)}, *messages]
    return [first | {"content": _joined(told, first["content"])}, *rest]


@functools.lru_cache(maxsize=64)
def _shows_system_messages(template: str) -> bool:
    chat = [{"role": "system", "content": _ROLE}, {"role": "user", "content": "Hello"}]
    try:
        found = render_jinja_template([chat], chat_template=template, bos_token="", eos_token="")
    except Exception:  # a template may raise anything
        return False
    return _ROLE in str(found)


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    """Results become one turn of the user's, since many templates insist on turns by two."""
    written, follows_result = list[Message](), False
    for message in messages:
        role, content = message["role"], message.get("content")
        for call in message.get("tool_calls") or ():
            content = _joined(content, _call(call["function"]), "\n")
        if role == "tool":
            role, content = (
                "user",
                _joined(_joined("<tool_response>", content, ""), "</tool_response>", ""),
            )
        if follows_result and role == "user":
            content = _joined(written.pop()["content"], content, "\n")
        is_plain = role == message["role"] and not message.get("tool_calls")
        written.append(
            message | {"content": content} if is_plain else {"role": role, "content": content}
        )
        follows_result = message["role"] == "tool"
    return written


def _call(function: dict[str, Any]) -> str:
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else _json(arguments)
    return f'<tool_call>{{"name": {_json(function.get("name"))}, "arguments": {text}}}</tool_call>'


def _joined(first: Any, second: Any, gap: str = "\n\n") -> Any:
    """Of two contents, each a text or a list of parts."""
    if not (first and second):
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + gap + second
    sides = ([{"type": "text", "text": e}] if isinstance(e, str) else e for e in (first, second))
    return [part for side in sides for part in side]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
