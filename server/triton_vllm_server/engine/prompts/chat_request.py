"""A `Chat` as the request that vLLM's renderer and parsers take."""

from argparse import Namespace
from typing import Any, Final

import msgspec
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Chat, Message, Tool
from triton_vllm_server.engine.parsers.generic import GENERIC

ADJUSTED: Final = frozenset(
    {"skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"}
    | {"stop", "stop_token_ids", "structured_outputs"}
)
"""The sampling fields that a parser may change."""
_NO_ARGUMENTS: Final = {"type": "object", "properties": {}, "additionalProperties": False}
_SAME_NAME: Final = (
    *("add_generation_prompt", "continue_final_message", "parallel_tool_calls"),
    *("reasoning_effort", "include_reasoning", "chat_template_kwargs"),
)


class ChatRequest(ChatCompletionRequest):  # type: ignore[misc]
    tokenizing: Any = None

    def build_tok_params(self, model_config: Any) -> Any:
        return self.tokenizing


def chat_request(chat: Chat, sampling: dict[str, Any], args: Namespace, answered: bool) -> Any:
    """Without its messages, which are checked already: pydantic would take long over them."""
    asks_template = chat.chat_template or chat.chat_template_kwargs.get("chat_template")
    if asks_template and not args.trust_request_chat_template:
        raise InvalidArgumentError("chat_template needs model.json's trust_request_chat_template")
    fields = {name: getattr(chat, name) for name in _SAME_NAME}
    fields |= {name: sampling[name] for name in sampling.keys() & ADJUSTED}
    if chat.tools:
        choice: Any = chat.tool_choice
        if answered and choice == "auto" and args.refuses_auto:
            raise InvalidArgumentError(
                'tool_choice "auto" is turned off by model.json\'s enable_auto_tool_choice; '
                "make tool_choice require a tool or name one"
            )
        is_held = choice != "none" and (choice != "auto" or args.tool_call_parser == GENERIC)
        fields["tools"] = [_function(tool, is_held) for tool in chat.tools]
        fields["tool_choice"] = _function(choice, False) if isinstance(choice, Tool) else choice
    return ChatRequest(messages=[], chat_template=chat.chat_template, **fields)


def _function(tool: Tool, is_held: bool) -> dict[str, Any]:
    """Left alone, vLLM fixes only a forced call's outer form. A weak model then writes a sentence
    for the arguments, or invents some for a tool that takes none."""
    function = {
        name: each for name, each in msgspec.structs.asdict(tool).items() if each is not None
    }
    if is_held and tool.strict is not False:
        function |= {"strict": True, "parameters": tool.parameters or _NO_ARGUMENTS}
    return {"type": "function", "function": function}


def with_one_system_message(messages: list[Message]) -> list[Message]:
    system = "".join(each["content"] for each in messages if each["role"] == "system")
    return [{"role": "system", "content": system}, *(m for m in messages if m["role"] != "system")]
