"""Anthropic's messages."""

import json
from contextlib import suppress
from typing import Any, Final

from msgspec.json import encode

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.chats import constrain, read_tool
from triton_vllm_protocol.dialects.blocks import ONE_CHOICE_FIELDS, Block, BlockCodec
from triton_vllm_protocol.dialects.codec import Codec
from triton_vllm_protocol.dialects.errors import ANTHROPIC_ERRORS, named_event
from triton_vllm_protocol.dialects.openai import CHAT_EXAMPLE, read_effort
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.events import Delta, Started
from triton_vllm_protocol.requests import Chat, Generate, Message, Tokenize, Tool
from triton_vllm_protocol.sampling import FIELDS
from triton_vllm_protocol.values import Fields, json_object, objects, one_of, parse_json, text

_BILLING: Final = "x-anthropic-billing-header"  # differs in each request, and would spoil the cache
_role: Final = one_of("user", "assistant", "system")
_kind: Final = one_of("text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result")
_result_kind: Final = one_of("text", "image", "tool_reference")
_DELTAS: Final = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _read_chat(body: Fields) -> Chat:
    chat = Chat(_system(body.read("system", _blocks) or []), parse=True, may_merge_system=True)
    for message in body.require("messages", objects):
        role, blocks = message.require("role", _role), message.require("content", _blocks)
        chat.messages += _system(blocks) if role == "system" else _turn(role, blocks)
    match chat.messages:
        case [*_, {"role": "assistant", "content": said} as last] if said:
            chat.continue_final_message = "tool_calls" not in last
            chat.add_generation_prompt = not chat.continue_final_message
    for tool in body.read("tools", objects) or ():
        tool.require("input_schema", json_object).setdefault("type", "object")
        chat.tools.append(read_tool(tool, "input_schema"))
    choice, thinking = body.inner("tool_choice"), body.inner("thinking")
    chat.parallel_tool_calls = not choice.flag("disable_parallel_tool_use")
    match choice.read("type", one_of("auto", "any", "tool", "none")):
        case "tool":
            chat.tool_choice = Tool(choice.require("name", text))
        case "any" | "none" as kind:
            chat.tool_choice = "required" if kind == "any" else "none"
    chat.chat_template_kwargs = body.read("chat_template_kwargs", json_object) or {}
    chat.thinking_budget = thinking.read("budget_tokens", FIELDS["max_tokens"])
    if thinking.given.get("type") == "disabled":
        chat.chat_template_kwargs.setdefault("enable_thinking", False)
    chat.reasoning_effort = body.inner("output_config").read("effort", read_effort)
    return chat


def _blocks(name: str, value: Any) -> list[Fields]:
    return objects(name, [{"type": "text", "text": value}] if type(value) is str else value)


def _system(blocks: list[Fields]) -> list[Message]:
    texts = (block.require("text", text) for block in blocks)
    content = "".join(each for each in texts if not each.startswith(_BILLING))
    return [{"role": "system", "content": content}] if content else []


def _turn(role: str, blocks: list[Fields]) -> list[Message]:
    """The results of tools, which are messages of their own, and then the rest."""
    results, parts, message = list[Message](), list[Any](), dict[str, Any](role=role)
    for block in blocks:
        match block.require("type", _kind):
            case "text":
                parts.append({"type": "text", "text": block.require("text", text)})
            case "image":
                parts.append(_picture(block))
            case "thinking":
                thought = block.require("thinking", text)
                message["reasoning"] = message.get("reasoning", "") + thought
            case "tool_use":
                arguments = json.dumps(block.inner("input").given)
                function = {"name": block.require("name", text), "arguments": arguments}
                call = {"id": block.require("id", text), "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            case "tool_result":
                results += _result(block)
    if parts := [part for part in parts if part.get("text") != ""] or parts[:1]:
        message["content"] = parts[0].get("text", parts) if len(parts) == 1 else parts
    return [*results, message] if len(message) > 1 else results


def _result(block: Fields) -> list[Message]:
    result = {"role": "tool", "tool_call_id": block.require("tool_use_id", text)}
    texts, pictures, references = [], [], []
    for item in block.read("content", _blocks) or ():
        if (kind := item.require("type", _result_kind)) == "text":
            texts.append(item.require("text", text))
        elif kind == "image":
            pictures.append(_picture(item))
        else:
            references.append({"type": kind, "name": item.require("tool_name", text)})
    more: list[Message] = [{"role": "user", "content": pictures}, {**result, "content": references}]
    return [result | {"content": "\n".join(texts)}, *(each for each in more if each["content"])]


def _picture(block: Fields) -> dict[str, Any]:
    source = block.require("source", Fields)
    if source.given.get("type") == "url":
        return {"type": "image_url", "image_url": {"url": source.require("url", text)}}
    url = f"data:;base64,{source.require('data', text)}"
    return {"type": "image_url", "image_url": {"url": url}}


class Messages(BlockCodec):
    errors, summary, example = ANTHROPIC_ERRORS, "Answer a chat", CHAT_EXAMPLE

    def _read(self, body: Fields) -> Generate:
        self._blocks = []
        sampling = self._sampling(body, ONE_CHOICE_FIELDS)
        body.require("max_tokens", FIELDS["max_tokens"])
        if stop := body.read("stop_sequences", FIELDS["stop"]):
            sampling["stop"] = stop
        constrain(sampling, "output_config.format", body.inner("output_config").given.get("format"))
        return self._generate(body, [_read_chat(body)], sampling)

    def whole(self, answer: Answer) -> bytes:
        self._take_whole(answer)
        content = [_content(block) for block in self._blocks] or [{"type": "text", "text": ""}]
        return encode(self._message() | {"content": content} | self._stop())

    def _write_start(self, started: Started) -> bytes:
        return named_event({"type": "message_start", "message": self._message()})

    def _open(self, block: Block) -> bytes:
        opening = {"index": block.index, "content_block": _content(block)}
        return named_event({"type": "content_block_start", **opening})

    def _grow(self, block: Block, text: str, delta: Delta | None) -> bytes:
        kind, name = _DELTAS[block.kind]
        return _block_delta(block, {"type": kind, name: text})

    def _close(self, block: Block) -> bytes:
        stop = named_event({"type": "content_block_stop", "index": block.index})
        if block.kind == "reasoning":
            return _block_delta(block, {"type": "signature_delta", "signature": block.token}) + stop
        return stop

    def end(self) -> bytes:
        ending = {"type": "message_delta", "delta": self._stop(), "usage": self._message()["usage"]}
        return named_event(ending) + named_event({"type": "message_stop"})

    def _message(self) -> dict[str, Any]:
        answer = self.answer
        return {
            "id": f"msg_{self.origin.id}",
            "type": "message",
            "role": "assistant",
            "model": self.origin.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": answer.prompt_tokens - answer.cached_tokens,
                "cache_read_input_tokens": answer.cached_tokens,
                "cache_creation_input_tokens": 0,  # since it costs nothing more here
                "output_tokens": answer.completion_tokens,
            },
        }

    def _stop(self) -> dict[str, Any]:
        choice = self.answer.choices[0]
        if choice.last.finish_reason == "length" or choice.calls:
            reason = "max_tokens" if choice.last.finish_reason == "length" else "tool_use"
        elif isinstance(choice.last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.last.stop_reason}
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}


def _block_delta(block: Block, delta: dict[str, str]) -> bytes:
    return named_event({"type": "content_block_delta", "index": block.index, "delta": delta})


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        signature = block.token if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    arguments = {}
    with suppress(InvalidArgumentError):  # they are still to come, or were cut short
        arguments = json_object("input", parse_json("input", block.text))
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}


class CountMessages(Codec):
    errors, summary, example = ANTHROPIC_ERRORS, "Count a chat's tokens", CHAT_EXAMPLE

    def _read(self, body: Fields) -> Tokenize:
        return Tokenize([_read_chat(body)])

    def whole(self, answer: Answer) -> bytes:
        count = len(answer.token_ids)
        return encode(
            {"input_tokens": count, "context_management": {"original_input_tokens": count}}
        )
