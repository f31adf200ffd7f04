"""Reads the parts of a chat that several dialects and the SDK take in OpenAI's forms."""

from typing import Any

import msgspec

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Chat, Tool
from triton_vllm_protocol.sampling import FIELDS
from triton_vllm_protocol.values import Fields, boolean, json_object, objects, refusal, text


def read_tool(fields: Fields, schema: str = "parameters") -> Tool:
    return Tool(
        fields.require("name", text),
        fields.read("description", text),
        fields.read(schema, json_object),
        fields.read("strict", boolean),
        fields.read("defer_loading", boolean),
    )


def offer_tools(chat: Chat, fields: Fields) -> None:
    """From `tools` and `tool_choice`."""
    for tool in fields.read("tools", objects) or ():
        chat.tools.append(read_tool(tool.require("function", Fields)))
    match choice := fields.given.get("tool_choice"):
        case None | "auto" | "none" | "required":
            chat.tool_choice = choice or "auto"
        case {"function": {"name": str(name)}}:
            chat.tool_choice = Tool(name)
        case _:
            raise refusal("tool_choice", "'auto', 'none', 'required' or a named function", choice)


def constrain(sampling: dict[str, Any], name: str, form: Any) -> None:
    """Add a `response_format`, or its like in another dialect, to the sampling fields."""
    match form:
        case None | {"type": "text"}:
            return
        case {"type": "json_object"}:
            constraint: dict[str, Any] = {"json_object": True}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_schema",
            "schema": dict(schema),
        }:
            constraint = {"json": schema}
        case {"type": "structural_tag"}:
            constraint = {"structural_tag": msgspec.json.encode(form).decode()}
        case _:
            raise refusal(name, 'of the type "json_object", or "json_schema" with a schema', form)
    if "structured_outputs" in sampling:
        raise InvalidArgumentError(f"give {name} or structured_outputs, not both")
    sampling["structured_outputs"] = FIELDS["structured_outputs"](name, constraint)
