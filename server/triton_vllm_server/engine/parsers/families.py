"""Tells a model's family by the markup in its chat template, or else by its architecture.

The template comes first, since a fine-tune may keep its base's architecture and write another's
markup. In each table, the first row that fits wins.
"""

from typing import Final, NamedTuple


class Sign(NamedTuple):
    parser: str
    markup: tuple[str, ...] = ()  # all of it is in the template
    model_types: tuple[str, ...] = ()  # if any are given, the model has one of them

    def fits(self, template: str, model_type: str) -> bool:
        is_of_type = not self.model_types or model_type in self.model_types
        return is_of_type and all(each in template for each in self.markup)


_BAR: Final = "\N{FULLWIDTH VERTICAL LINE}"
_DEEPSEEK_CALLS: Final = "tool\N{LOWER ONE EIGHTH BLOCK}calls\N{LOWER ONE EIGHTH BLOCK}begin"

TOOL_SIGNS: Final = (
    Sign("openai", model_types=("gpt_oss",)),
    Sign("deepseek_v4", model_types=("deepseek_v4",)),  # these two have code for a template
    Sign("deepseek_v32", model_types=("deepseek_v32",)),
    Sign("deepseek_v32", (f"{_BAR}DSML{_BAR}", "function_calls")),
    Sign("deepseek_v3", (_DEEPSEEK_CALLS, "```json")),
    Sign("deepseek_v31", (_DEEPSEEK_CALLS,)),
    Sign("kimi_k2", ("<|tool_calls_section_begin|>",)),
    Sign("minimax_m2", ("<minimax:tool_call>",)),
    Sign("seed_oss", ("<seed:tool_call>",)),
    Sign("glm45", ("<tool_call>", "<arg_key>")),
    Sign("qwen3_coder", ("<tool_call>", "<function=")),
    Sign("hermes", ("<tool_call>",)),
    Sign("gemma4", ("<|tool_call>",)),
    Sign("functiongemma", ("<start_function_call>",)),
    Sign("mistral", ("[TOOL_CALLS]",)),
    Sign("lfm2", ("<|tool_list_start|>",)),
    Sign("lfm2", ("<|tool_call_start|>",)),
    Sign("olmo3", ("<function_calls>", "<functions>")),
    Sign("granite", ("<|start_of_role|>", "tools")),
    Sign("llama4_pythonic", ("<|header_start|>", "[func_name")),
    Sign("llama4_json", ("<|header_start|>", "ipython")),
    Sign("llama3_json", ("<|start_header_id|>", "ipython")),
)

# Some of these parsers take all text for reasoning until its end marker comes. So a sign must
# show that the model thinks, and not only that the template strips old thoughts.
REASONING_SIGNS: Final = (
    Sign("openai_gptoss", model_types=("gpt_oss",)),
    Sign("deepseek_v4", model_types=("deepseek_v4",)),
    Sign("deepseek_v3", model_types=("deepseek_v32",)),
    Sign("deepseek_v3", (f"<{_BAR}Assistant{_BAR}>", "</think>", "thinking")),
    Sign("deepseek_r1", (f"<{_BAR}Assistant{_BAR}>", "</think>")),
    Sign("gemma4", ("<|channel>",)),
    Sign("mistral", ("[THINK]",)),
    Sign("seed_oss", ("<seed:think>",)),
    Sign("kimi_k2", ("<|tool_calls_section_begin|>", "<think>")),
    Sign("glm45", ("<arg_key>", "<think>")),
    Sign("qwen3", ("<think>", "enable_thinking", "<|im_start|>")),
)

OPEN_THOUGHT: Final = "<think>"
"""A prompt that ends in this is answered by reasoning first, whatever the family."""


def recognise(template: str, model_type: str, prompt: str) -> tuple[str | None, str | None]:
    """The tool parser and the reasoning parser. `prompt` is a chat as the template writes it."""
    tools, reasoning = (
        next((sign.parser for sign in signs if sign.fits(template, model_type)), None)
        for signs in (TOOL_SIGNS, REASONING_SIGNS)
    )
    if reasoning is None and prompt.rstrip().endswith(OPEN_THOUGHT):
        reasoning = "minimax_m2" if tools == "minimax_m2" else "deepseek_r1"
    return tools, reasoning
