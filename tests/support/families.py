"""Chat templates in each family's markup, and what a model of that family would answer.

Each answer is one call of `weather` for Oslo, after `THOUGHT` where the family reasons.
"""

from typing import NamedTuple

THOUGHT = "They want the weather."
ARGUMENTS = '{"city": "Oslo"}'
WEATHER = {
    "name": "weather",
    "description": "The weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": ["Oslo", "Rome"]}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]


class Family(NamedTuple):
    parsers: tuple[str, str | None]
    template: str
    says: tuple[str, ...]
    markers: tuple[str, ...] = ()


def template(turn, call, opening):
    """`turn` starts a message of `role`, `call` writes `f`, and `opening` starts the answer."""
    return (
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
        "{% for message in messages %}{% set role = message.role %}"
        + turn
        + "{{ message.content or '' }}"
        "{% for each in message.tool_calls or [] %}{% set f = each.function %}"
        + call
        + "{% endfor %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


def wide(name):
    """DeepSeek writes its markers with wide bars and low blocks."""
    bar, block = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"<{bar}{name.replace(' ', block)}{bar}>"


NAME, JSON, EACH = (
    "{{ f.name }}",
    "{{ f.arguments | tojson }}",
    "{% for k, v in f.arguments.items() %}",
)
CHATML, CHATML_OPENING = "<|im_start|>{{ role }}: ", "<|im_start|>assistant: "
HERMES_CALL = '<tool_call>{"name": "' + NAME + '", "arguments": ' + JSON + "}</tool_call>"
HERMES_SAYS = (
    "<tool_call>",
    '\n{"name": "weather", ',
    '"arguments": ',
    ARGUMENTS,
    "}\n",
    "</tool_call>",
)
THINKS = ("<think>", THOUGHT, "</think>")
SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
CALLS, CALL, SEP = wide("tool calls begin"), wide("tool call begin"), wide("tool sep")
ENDS = (wide("tool call end"), wide("tool calls end"))

FAMILIES = {
    "qwen2.5": Family(("hermes", None), template(CHATML, HERMES_CALL, CHATML_OPENING), HERMES_SAYS),
    "qwen3": Family(
        ("hermes", "qwen3"),
        template(CHATML, HERMES_CALL, CHATML_OPENING + SWITCH),
        (*THINKS, *HERMES_SAYS),
        ("<|im_start|>", "<|im_end|>"),
    ),
    "qwen3-instruct": Family(  # it strips old thoughts, but has none
        ("hermes", None),
        template(CHATML + "{% set old = '<think></think>' %}", HERMES_CALL, CHATML_OPENING),
        HERMES_SAYS,
        ("<think>", "</think>"),
    ),
    "qwq": Family(
        ("hermes", "deepseek_r1"),
        template(CHATML, HERMES_CALL, CHATML_OPENING + "<think> "),
        (*THINKS[1:], *HERMES_SAYS),
        ("<think>",),
    ),
    "qwen3-coder": Family(
        ("qwen3_coder", None),
        template(
            CHATML,
            f"<tool_call><function={NAME}>{EACH}<parameter={{{{ k }}}}>{{{{ v }}}}</parameter>"
            "{% endfor %}</function></tool_call>",
            CHATML_OPENING,
        ),
        (
            "<tool_call>",
            "\n<function=weather>\n",
            "<parameter=city>\nOslo\n</parameter>\n",
            "</function>\n",
            "</tool_call>",
        ),
    ),
    "llama3": Family(
        ("llama3_json", None),
        template(
            "<|start_header_id|>{{ 'ipython' if role == 'tool' else role }}<|end_header_id|>",
            '{"name": "' + NAME + '", "parameters": ' + JSON + "}",
            "<|start_header_id|>assistant<|end_header_id|>",
        ),
        ('{"name": "weather"', ', "parameters": {"city": ', '"Oslo"}}'),
        ("<|python_tag|>",),
    ),
    "llama4": Family(
        ("llama4_pythonic", None),
        "{% if tools %}Answer as [func_name(key=value)].{% endif %}"
        + template(
            "<|header_start|>{{ 'ipython' if role == 'tool' else role }}<|header_end|>",
            f"[{NAME}({EACH}{{{{ k }}}}={{{{ v | tojson }}}}{{% endfor %}})]",
            "<|header_start|>assistant<|header_end|>",
        ),
        ("[weather(", 'city="Oslo"', ")]"),
    ),
    "mistral": Family(
        ("mistral", None),
        template("[INST]", f"[TOOL_CALLS]{NAME}[ARGS]{JSON}", "[/INST]"),
        ("[TOOL_CALLS]", '[{"name": "weather", ', '"arguments": ', ARGUMENTS, "}]"),
    ),
    "deepseek-r1": Family(
        ("deepseek_v3", "deepseek_r1"),
        template(
            wide("User"),
            f"{CALLS}{CALL}function{SEP}{NAME}\n```json\n{JSON}\n```{''.join(ENDS)}",
            wide("Assistant") + "{% set old = '</think>' %}<think> ",
        ),
        (
            *THINKS[1:],
            CALLS,
            CALL,
            "function",
            SEP,
            "weather\n",
            "```json\n",
            ARGUMENTS,
            "\n```",
            *ENDS,
        ),
        ("<think>",),
    ),
    "deepseek-v3.1": Family(
        ("deepseek_v31", "deepseek_v3"),
        template(
            wide("User"),
            f"{CALLS}{CALL}{NAME}{SEP}{JSON}{''.join(ENDS)}",
            wide("Assistant") + "{{ '<think>' if thinking else '</think>' }}",
        ),
        (CALLS, CALL, "weather", SEP, ARGUMENTS, *ENDS),
        ("<think>", "</think>"),
    ),
    "gemma4": Family(
        ("gemma4", "gemma4"),
        template(
            "<|turn>{{ role }} ",
            f"<|tool_call>call:{NAME}{JSON}<tool_call|>",
            "<|turn>model {% if enable_thinking is false %}<|channel><channel|>{% endif %}",
        ),
        (
            "<|channel>",
            "thought\n",
            THOUGHT,
            "<channel|>",
            "<|tool_call>",
            "call:weather",
            '{city:<|"|>Oslo<|"|>}',
            "<tool_call|>",
        ),
        ("<|turn>",),
    ),
    "glm": Family(
        ("glm45", "glm45"),
        template(
            "<|{{ role }}|>",
            f"<tool_call>{NAME}{EACH}<arg_key>{{{{ k }}}}</arg_key>"
            "<arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
            "<|assistant|>" + SWITCH,
        ),
        (
            *THINKS,
            "<tool_call>",
            "weather",
            "<arg_key>city</arg_key>",
            "<arg_value>Oslo</arg_value>",
            "</tool_call>",
        ),
    ),
    "kimi": Family(
        ("kimi_k2", None),
        template(
            "<|im_user|>{{ role }}<|im_middle|>",
            f"<|tool_calls_section_begin|><|tool_call_begin|>{NAME}<|tool_call_argument_begin|>{JSON}"
            "<|tool_call_end|><|tool_calls_section_end|>",
            "<|im_assistant|>assistant<|im_middle|>",
        ),
        (
            "<|tool_calls_section_begin|>",
            "<|tool_call_begin|>",
            "functions.weather:0",
            "<|tool_call_argument_begin|>",
            ARGUMENTS,
            "<|tool_call_end|>",
            "<|tool_calls_section_end|>",
        ),
    ),
}
