"""Makes a tool call a real one, or refuses it.

Left alone, vLLM fixes only a forced call's outer form. A weak model then writes a sentence for the
arguments, or invents some for a tool that takes none.
"""

from argparse import Namespace
from typing import Any, Final

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.parsers.choice import FORCED_ONLY

_NO_ARGUMENTS: Final = {"type": "object", "properties": {}, "additionalProperties": False}


def check_tools(body: dict[str, Any], limits: Settings) -> None:
    if type(tools := body.get("tools")) is list:
        limits.check_size("the number of tools", len(tools), "max_tools")


def refuse_unparsed_calls(body: dict[str, Any], args: Namespace) -> None:
    is_free = body.get("tools") and _kind_of_choice(body) in (None, "auto")
    if is_free and args.tool_call_parser == FORCED_ONLY:
        raise InvalidArgumentError(
            "tool_choice \"auto\" needs a parser for this model's calls: set model.json's "
            "tool_call_parser, or make tool_choice require a tool or name one"
        )


def _kind_of_choice(body: dict[str, Any]) -> Any:
    choice = body.get("tool_choice")
    return choice.get("type") if type(choice) is dict else choice


def hold_forced_calls_to_their_schemas(body: dict[str, Any]) -> None:
    """For tools in the forms of chat, of responses and of Anthropic's messages."""
    tools = body.get("tools")
    if (
        _kind_of_choice(body) not in ("required", "function", "any", "tool")
        or type(tools) is not list
    ):
        return
    for tool in tools:
        if type(tool) is not dict or tool.get("type", "function") != "function":
            continue
        function = tool.get("function", tool)
        if type(function) is dict and function.get("strict") is not False:
            schema = "input_schema" if "input_schema" in function else "parameters"
            function |= {"strict": True, schema: function.get(schema) or _NO_ARGUMENTS}
