"""A tool parser that knows no markup. vLLM then holds a forced call to a JSON schema."""

from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage, ExtractedToolCallInformation
from vllm.tool_parsers import ToolParser


class ForcedCalls(ToolParser):  # type: ignore[misc]
    def extract_tool_calls(self, model_output: str, request: Any) -> Any:
        return ExtractedToolCallInformation(tools_called=False, tool_calls=[], content=model_output)

    def extract_tool_calls_streaming(
        self, previous_text: str, current_text: str, delta_text: str, *rest: Any
    ) -> Any:
        return DeltaMessage(content=delta_text)
