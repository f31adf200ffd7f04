"""The parts of Ollama's bodies: its options, messages and formats."""

from collections import deque
from typing import Any, Final

from msgspec.json import encode

from triton_vllm_protocol.chats import constrain
from triton_vllm_protocol.dialects.openai import read_effort
from triton_vllm_protocol.requests import MAX_SEQUENCES, Chat, Message
from triton_vllm_protocol.sampling import FIELDS
from triton_vllm_protocol.values import (
    Fields,
    fault_in,
    integer,
    json_object,
    list_of,
    objects,
    refusal,
    text,
)

_SAMPLING: Final = {"repeat_penalty": "repetition_penalty"} | {
    name: name
    for name in (
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "stop",
        "presence_penalty",
        "frequency_penalty",
    )
}
_ONLY: Final = {"mirostat": 0, "tfs_z": 1, "typical_p": 1}  # at which they are off
_OF_THE_MACHINE: Final = frozenset(
    {"num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "f16_kv"}
    | {"use_mmap", "use_mlock", "mirostat_tau", "mirostat_eta", "repeat_last_n", "num_keep"}
)
"""They say how to load a model, or matter only beside another option, and change no answer."""
_whole: Final = integer(-(2**63), 2**63 - 1)


def read_options(body: Fields) -> dict[str, Any]:
    """As sampling fields."""
    options, sampling = body.inner("options"), dict[str, Any]()
    for name, value in options.given.items():
        if name in _SAMPLING and value is not None:
            sampling[_SAMPLING[name]] = FIELDS[_SAMPLING[name]](options.path(name), value)
        elif name not in {*_OF_THE_MACHINE, "seed", "num_predict"} and value not in (
            None,
            _ONLY.get(name),
        ):
            raise fault_in(options.path(str(name)[:80]), "is not supported")
    if (seed := options.read("seed", _whole)) is not None and seed >= 0:
        sampling["seed"] = FIELDS["seed"]("options.seed", seed)
    length = options.read("num_predict", _whole) or 0
    sampling["max_tokens"] = (
        FIELDS["max_tokens"]("options.num_predict", length) if length > 0 else None
    )
    if (reach := options.read("repeat_last_n", _whole)) == 0:
        sampling["repetition_penalty"] = 1.0
    elif reach and reach > 0 and sampling.get("repetition_penalty", 1) != 1:
        raise refusal("options.repeat_last_n", "0 or -1, since a penalty covers the context", reach)
    return sampling


def constrain_to_format(sampling: dict[str, Any], form: Any) -> None:
    if form == "json":
        constrain(sampling, "format", {"type": "json_object"})
    elif isinstance(form, dict) and form:
        constrain(sampling, "format", {"type": "json_schema", "schema": form})
    elif form:
        raise refusal("format", "'json' or a schema", form)


def read_thinking(chat: Chat, body: Fields) -> None:
    if isinstance(think := body.given.get("think"), bool):
        chat.chat_template_kwargs = {"enable_thinking": think, "thinking": think}
    else:
        chat.reasoning_effort = body.read("think", read_effort)


def read_messages(body: Fields) -> list[Message]:
    """Its calls need have no ids. Results then answer them in their order."""
    messages, unanswered = list[Message](), deque[str]()
    for number, given in enumerate(body.read("messages", objects) or ()):
        message = {
            "role": given.require("role", text).lower(),
            "content": content_of(given, "content"),
        }
        if thinking := given.read("thinking", text):
            message["reasoning"] = thinking
        if calls := given.read("tool_calls", objects):
            message["tool_calls"] = [_call(f"c{number:05}{at:03}", e) for at, e in enumerate(calls)]
            unanswered = deque(each["id"] for each in message["tool_calls"])
        if message["role"] == "tool":
            due = unanswered.popleft() if unanswered else ""
            message["tool_call_id"] = given.read("tool_call_id", text) or due
            message |= {"name": name} if (name := given.read("tool_name", text)) else {}
        messages.append(message)
    return messages


def content_of(fields: Fields, key: str) -> Any:
    said = fields.read(key, text) or ""
    if not (images := fields.read("images", list_of(text, MAX_SEQUENCES))):
        return said
    urls = (each if each.startswith("data:") else f"data:image/*;base64,{each}" for each in images)
    return [
        *({"type": "image_url", "image_url": {"url": e}} for e in urls),
        {"type": "text", "text": said},
    ]


def _call(id: str, call: Fields) -> dict[str, Any]:
    function = call.require("function", Fields)
    arguments = encode(function.read("arguments", json_object) or {}).decode()
    named = {"name": function.require("name", text), "arguments": arguments}
    return {"id": call.read("id", text) or id, "type": "function", "function": named}
