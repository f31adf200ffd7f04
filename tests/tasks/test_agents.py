"""Tools and reasoning with no settings. `thinker` has Qwen3's markup, and `tiny` has none."""

import json

import anthropic
import pytest

from tests.support.families import ARGUMENTS, THOUGHT, TOOLS, WEATHER
from triton_vllm_client import InvalidArgumentError

QUESTION = [{"role": "user", "content": "How is Oslo?"}]
RULES = "Read a file before you change it, and run the tests afterwards. " * 60
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
BETAS = ["claude-code-20250219", "interleaved-thinking-2025-05-14", "context-management-2025-06-27"]


@pytest.fixture(scope="module")
def claude(gateway):
    with anthropic.Anthropic(base_url=gateway.url, api_key="unused", max_retries=0) as client:
        yield client.beta.messages  # which adds ?beta=true


def messages_request(model="thinker", rules=RULES):
    earlier = [
        {"type": "thinking", "thinking": "Rome first.", "signature": "c2lnbmVk"},
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Rome"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": False}
    tool = {"name": "weather", "description": "", "input_schema": WEATHER["parameters"]}
    return {
        "model": model,
        "betas": BETAS,
        "system": [
            {"type": "text", "text": "You code."},
            {"type": "text", "text": rules, **CACHED},
        ],
        "tools": [tool | CACHED],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "messages": [
            *QUESTION,
            {"role": "assistant", "content": earlier},
            {
                "role": "user",
                "content": [
                    result | {"content": [{"type": "text", "text": "Sunny"}]},
                    {"type": "text", "text": "Go on.", **CACHED},
                ],
            },
        ],
    }


def responses_request(rules=RULES):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    summary = [{"type": "summary_text", "text": "Rome first."}]
    return {
        "model": "thinker",
        "instructions": rules,
        "tools": [{"type": "function", "strict": False, **WEATHER}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "input": [
            message("developer", "The sandbox is read-only."),
            message("user", "How is Oslo?"),
            {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": None},
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "c1", "output": "Sunny"},
        ],
    }


def test_the_choice_is_logged(stack):
    assert "tool_call_parser: hermes; reasoning_parser: qwen3" in stack.log


def test_a_coding_agents_messages(claude):
    request = messages_request()
    more = {"max_tokens": 8000, "metadata": {"user_id": "user_1_session_2"}}
    with claude.stream(**request, **more) as stream:
        streamed = stream.get_final_message()
    for reply in (streamed, claude.create(**request, **more)):
        thought, call = reply.content
        assert (thought.thinking, call.name, call.input) == (THOUGHT, "weather", {"city": "Oslo"})
        assert reply.stop_reason == "tool_use"
    used = reply.usage.input_tokens + (reply.usage.cache_read_input_tokens or 0)
    assert claude.count_tokens(**request).input_tokens == used


def test_a_coding_agents_responses(official):
    request = responses_request()
    more = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "s1"}
    more |= {"extra_headers": {"OpenAI-Beta": "responses=experimental", "session_id": "s1"}}
    *_, last = official.responses.create(**request, **more, stream=True)
    for reply in (last.response, official.responses.create(**request, **more)):
        thought, call = reply.output
        assert (thought.content[0].text, call.name) == (THOUGHT, "weather")
        assert json.loads(call.arguments) == {"city": "Oslo"}
    assert official.responses.input_tokens.count(**request).input_tokens == reply.usage.input_tokens


def test_a_count_may_exceed_the_context(claude, official):
    assert claude.count_tokens(**messages_request(rules=RULES * 20)).input_tokens > 16_384
    assert (
        official.responses.input_tokens.count(**responses_request(RULES * 20)).input_tokens > 16_384
    )


def test_a_thinking_budget_is_no_fault_for_a_model_that_does_not_think(claude):
    request = messages_request("tiny", "Be brief.") | {
        "tool_choice": {"type": "tool", "name": "weather"}
    }
    assert (
        claude.create(**request, max_tokens=1100, extra_body={"temperature": 0}).content[-1].name
        == "weather"
    )


async def test_the_sdk_returns_calls_and_reasoning(sdk):
    options = {"model": "thinker", "tools": TOOLS, "n": 2, "seed": 1}
    stream = sdk.stream(QUESTION, **options)
    chunks = [chunk async for chunk in stream]
    assert "".join(each.reasoning for each in chunks if each.index == 1) == THOUGHT
    assert [len(each.tool_calls) for each in chunks if each.finish_reason] == [1, 1]
    for answer in (stream.completion(), await sdk.generate(QUESTION, **options)):
        (call,) = answer.tool_calls
        assert (answer.reasoning, answer.text, answer.finish_reason) == (THOUGHT, "", "tool_calls")
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
        assert answer.usage.completion_tokens == 20
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    again = await sdk.generate([*QUESTION, answer.choices[0].message, result], **options)
    assert again.usage.prompt_tokens > answer.usage.prompt_tokens > 0


async def test_the_sdk_leaves_an_answer_unparsed_unless_asked(sdk):
    assert (await sdk.generate(QUESTION, model="thinker")).text.startswith(f"<think>{THOUGHT}")
    assert (await sdk.generate(QUESTION, model="thinker", reasoning=True)).reasoning == THOUGHT


async def test_a_chosen_reasoning_parser_holds_no_grammar_back(sdk, gateway):
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes"]}}}
    assert (await sdk.generate(QUESTION, model="thinker", response_format=shape)).text == '"yes"'
    reply = gateway.json("/v1/completions", model="thinker", prompt="a", response_format=shape)
    assert reply["choices"][0]["text"] == '"yes"'


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
async def test_without_a_parser_a_forced_call_still_works(sdk, choice):
    options = {
        "model": "tiny",
        "tools": TOOLS,
        "tool_choice": choice,
        "temperature": 0,
        "max_tokens": 200,
    }
    # Or the random model may write blanks, or further calls, without end.
    marks = [(await sdk.tokenize(each, model="tiny")).token_ids[-1] for each in '[{":,}]']
    options["logit_bias"] = {mark: 50 + 5 * place for place, mark in enumerate(marks)}
    options["logit_bias"][1] = 100  # its end of text
    async for _ in (stream := sdk.stream(QUESTION, **options)):
        pass
    for answer in (stream.completion(), await sdk.generate(QUESTION, **options)):
        assert answer.tool_calls[0].name == "weather"
        assert json.loads(answer.tool_calls[0].arguments)["city"] in ("Oslo", "Rome")


async def test_without_a_parser_a_model_is_told_of_its_tools_and_its_calls(gateway):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    chat = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}]
    chat.append({"role": "tool", "tool_call_id": "1", "content": "Snow"})
    body = {"model": "tiny", "tools": TOOLS, "max_tokens": 1, "return_prompt_text": True}
    prompt = gateway.json("/v1/chat/completions", messages=chat, **body)["prompt_text"]
    assert json.dumps(TOOLS[0]["function"]["parameters"]) in prompt
    assert '<tool_call>{"name": "weather", "arguments": {}}</tool_call>' in prompt
    assert "<tool_response>Snow</tool_response>" in prompt


async def test_vllms_own_refusal_is_raised_by_the_sdk(sdk):
    with pytest.raises(InvalidArgumentError, match="tools"):
        await anext(sdk.stream(QUESTION, model="thinker", tools=[{"type": "function"}]))
