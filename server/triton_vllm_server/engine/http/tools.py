"""Makes a forced tool call a real one.

Left alone, vLLM fixes only a call's outer form. A weak model then writes a sentence for the
arguments, or invents some for a tool that takes none.
"""

from typing import Any, Final

_NO_ARGUMENTS: Final = {"type": "object", "properties": {}, "additionalProperties": False}


def hold_forced_calls_to_their_schemas(body: dict[str, Any]) -> None:
    """For tools in the forms of chat, of responses and of Anthropic's messages."""
    choice, tools = body.get("tool_choice"), body.get("tools")
    kind = choice.get("type") if type(choice) is dict else choice
    if kind not in ("required", "function", "any", "tool") or type(tools) is not list:
        return
    for tool in tools:
        if type(tool) is not dict or tool.get("type", "function") != "function":
            continue
        function = tool.get("function", tool)
        if type(function) is dict and function.get("strict") is not False:
            schema = "input_schema" if "input_schema" in function else "parameters"
            function |= {"strict": True, schema: function.get(schema) or _NO_ARGUMENTS}
