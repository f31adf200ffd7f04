"""Reads a request to OpenAI's Responses API as a chat."""

import json
from typing import Any, Final

from msgspec.structs import replace

from triton_vllm_protocol.chats import read_tool
from triton_vllm_protocol.dialects.openai import read_effort
from triton_vllm_protocol.requests import Chat, Message, Tool
from triton_vllm_protocol.values import (
    Fields,
    fault_in,
    json_object,
    objects,
    one_of,
    refusal,
    text,
)

_item_kind: Final = one_of(
    *("message", "reasoning", "function_call", "function_call_output"),
    *("custom_tool_call", "custom_tool_call_output"),
)
_part_kind: Final = one_of("input_text", "output_text", "text", "refusal", "input_image")
_FREE_TEXT: Final = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The text for the tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


class ResponseInput:
    """Models know only functions. So a custom tool becomes one of a single string, and a tool in
    a namespace one whose name has both parts."""

    def __init__(self, body: Fields) -> None:
        self.custom_tools: set[str] = set()
        self.namespaces: dict[str, tuple[str, str]] = {}  # by the name that the model sees
        self.chat = chat = Chat([], parse=True)
        if instructions := body.read("instructions", text):
            chat.messages.append({"role": "system", "content": instructions})
        for item in (items := body.require("input", _items)):
            self._add_item(item)
        if items and items[-1].given.get("status") in ("in_progress", "incomplete"):
            chat.continue_final_message = "tool_calls" not in chat.messages[-1] and (
                chat.messages[-1]["role"] == "assistant"
            )
            chat.add_generation_prompt = not chat.continue_final_message
        for tool in body.read("tools", objects) or ():
            self._add_tool(tool)
        self._choose_tool(body.given.get("tool_choice"))
        chat.parallel_tool_calls = body.flag("parallel_tool_calls", True)
        chat.include_reasoning = body.flag("include_reasoning", True)
        chat.reasoning_effort = body.inner("reasoning").read("effort", read_effort)
        chat.chat_template_kwargs = body.read("chat_template_kwargs", json_object) or {}

    def _add_item(self, item: Fields) -> None:
        match kind := item.read("type", _item_kind):
            case "reasoning":
                parts = item.read("content", objects) or item.read("summary", objects) or ()
                thought = "".join(part.require("text", text) for part in parts)
                self._turn("reasoning")["reasoning"] = thought
            case "function_call" | "custom_tool_call":
                names = (item.read("namespace", text), item.require("name", text))
                name = "__".join(filter(None, names))
                if kind == "function_call":
                    arguments = item.require("arguments", text)
                else:
                    free_text = {"input": item.require("input", text)}
                    arguments = json.dumps(free_text, ensure_ascii=False)
                call = {"id": item.require("call_id", text), "type": "function"}
                calls = self._turn("").setdefault("tool_calls", [])
                calls.append(call | {"function": {"name": name, "arguments": arguments}})
            case "function_call_output" | "custom_tool_call_output":
                result = {"role": "tool", "tool_call_id": item.require("call_id", text)}
                self.chat.messages.append(result | {"content": item.require("output", _content)})
            case _:
                role, content = item.require("role", text), item.require("content", _content)
                if role != "assistant":
                    self.chat.messages.append({"role": role, "content": content})
                elif isinstance(content, str):
                    self._turn("content")["content"] = content
                else:
                    self._turn("content")["content"] = "".join(p.get("text", "") for p in content)

    def _turn(self, field: str) -> Message:
        """The assistant's message that is to get this field: its items in a row make one."""
        messages = self.chat.messages
        if not messages or messages[-1]["role"] != "assistant" or field in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    def _add_tool(self, tool: Fields) -> None:
        """Those that OpenAI would run itself, such as web search, are not offered to the model."""
        match tool.require("type", text):
            case "function":
                self.chat.tools.append(read_tool(tool))
            case "custom":
                if tool.inner("format").given.get("type") == "grammar":
                    raise fault_in(tool.path("format"), "cannot be a grammar; use free text")
                self.chat.tools.append(replace(read_tool(tool), parameters=_FREE_TEXT))
                self.custom_tools.add(self.chat.tools[-1].name)
            case "namespace":
                namespace = tool.require("name", text)
                for inner in map(read_tool, tool.require("tools", objects)):
                    self.chat.tools.append(replace(inner, name=f"{namespace}__{inner.name}"))
                    self.namespaces[self.chat.tools[-1].name] = (namespace, inner.name)

    def _choose_tool(self, choice: Any) -> None:
        match choice:
            case None | "auto" | "none" | "required":
                self.chat.tool_choice = choice or "auto"
            case {"type": "function" | "custom", "name": str(name)}:
                inner = [full for full, parts in self.namespaces.items() if parts[1] == name]
                is_own = len(inner) != 1 or any(tool.name == name for tool in self.chat.tools)
                self.chat.tool_choice = Tool(name if is_own else inner[0])
            case _:
                raise refusal("tool_choice", "'auto', 'none', 'required' or a named tool", choice)


def _items(name: str, value: Any) -> list[Fields]:
    return objects(name, [{"role": "user", "content": value}] if type(value) is str else value)


def _content(name: str, value: Any) -> str | list[dict[str, Any]]:
    return value if type(value) is str else list(map(_part, objects(name, value)))


def _part(part: Fields) -> dict[str, Any]:
    if (kind := part.require("type", _part_kind)) == "input_image":
        return {"type": "image_url", "image_url": {"url": part.require("image_url", text)}}
    return {"type": "text", "text": part.require("refusal" if kind == "refusal" else "text", text)}
