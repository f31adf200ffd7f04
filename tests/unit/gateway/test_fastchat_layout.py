"""Deriving FastChat's template, for the shapes that chat templates come in."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.gateway.fastchat_prompt import build_prompt
from triton_vllm_gateway.dialects.fastchat.layout import derive_layout
from triton_vllm_protocol.errors import InvalidArgumentError


def turns(form, generation_prompt, *, start="", default_system=None):
    def template(messages, answer):
        if default_system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": default_system}, *messages]
        text = "".join(form.format(**message) for message in messages)
        return start + text + (generation_prompt if answer else "")

    return template


def without_system_role(messages, answer):
    if messages[0]["role"] == "system":
        raise InvalidArgumentError("System role not supported")
    return turns("<t>{role}\n{content}<e>\n", "<t>assistant\n", start="<bos>")(messages, answer)


def brackets(messages, answer):
    forms = {"system": "[SYS]{}[/SYS]", "user": "[INST] {} [/INST]", "assistant": " {}</s>"}
    return "<s>" + "".join(forms[each["role"]].format(each["content"]) for each in messages)


CHATML = "<|im_start|>{role}\n{content}<|im_end|>\n"
EXACT = turns(CHATML, "<|im_start|>assistant\n", start="{braces}", default_system="Be {kind}.")
TEMPLATES = {
    "default system": (EXACT, "<|im_end|>"),
    "optional system": (turns(CHATML, "<|im_start|>assistant\n"), "<|im_end|>"),
    "thinking": (turns(CHATML, "<|im_start|>assistant\n<think>\n"), "<|im_end|>"),
    "plain": (turns("{role}: {content}\n", "assistant:"), "\nuser:"),
    "no system role": (without_system_role, "<e>"),
    "brackets": (brackets, "</s>"),
}

TEXT = st.text("ab {}\né", min_size=1, max_size=8)


@st.composite
def conversations(draw):
    roles = ["system"] * draw(st.integers(0, 1)) + ["user", "assistant"] * draw(st.integers(0, 2))
    return [{"role": role, "content": draw(TEXT)} for role in [*roles, "user"]]


def layout_of(template):
    async def render(messages, answer):
        return template(messages, answer)

    return asyncio.run(derive_layout(render))


@given(conversations())
def test_fastchats_own_prompt_is_exact_where_fixed_texts_can_be(messages):
    conv = layout_of(EXACT).conversation("name")
    assert build_prompt(conv, messages) == EXACT(messages, True)


@pytest.mark.parametrize("name", TEMPLATES)
@given(messages=conversations())
def test_the_worker_reads_the_messages_back(name, messages):
    template, stop = TEMPLATES[name]
    if template is without_system_role:
        messages = [message for message in messages if message["role"] != "system"]
    layout = layout_of(template)

    assert layout.read(build_prompt(layout.conversation(name), messages)) == messages
    assert layout.stop == stop


@pytest.mark.parametrize("name", TEMPLATES)
@given(text=st.text("ab <>|[]:{}\né"))
def test_other_text_is_left_alone(name, text):
    assert layout_of(TEMPLATES[name][0]).read(text) is None


def test_a_template_that_drops_history_is_refused():
    with pytest.raises(InvalidArgumentError, match="--conv-template"):
        layout_of(lambda messages, answer: messages[-1]["content"])
