"""Stock clients and the SDK, with every kind of stream open while their engine is killed."""

import asyncio

import anthropic
import openai
import pytest

from tests.engine.streams import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    SAMPLING,
    assert_same_answer,
    http_cases,
)
from tests.gateway.process import Gateway
from tests.gateway.samples import COUNTING
from tests.support.models import smollm
from tests.support.server import Server
from tests.support.waiting import eventually
from triton_vllm_client import Client

pytestmark = pytest.mark.timeout(1800)

LENGTH = 64
CASES = http_cases(LENGTH, stop="twenty, twenty")  # late, so that the stream meets a kill
TOOLS = smollm(enable_auto_tool_choice=True, tool_call_parser="hermes")
# To this parser all is reasoning until the model writes `</think>`.
REASONING = smollm(
    reasoning_parser="olmo3", structured_outputs_config={"enable_in_reasoning": True}
)
THOUGHT = {"structured_outputs": {"regex": "[a-z ]{60}</think>[a-z ]{60}"}}


def reasoning_cases():
    thinking = {name: (CASES[name][0], CASES[name][1] | THOUGHT) for name in ("chat", "response")}
    return thinking | {"message": CASES["message"]}


BY_THE_CACHE = [
    "prompt_tokens_details",
    "input_tokens_details",
    "cache_read_input_tokens",
    "input_tokens",
]


async def by_http(url, path, body):
    official = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    claude = anthropic.AsyncAnthropic(base_url=url, api_key="unused", max_retries=0)
    create, required = {
        COMPLETIONS: (official.completions.create, ["prompt"]),
        CHAT: (official.chat.completions.create, ["messages"]),
        RESPONSES: (official.responses.create, []),
        MESSAGES: (claude.messages.create, ["messages", "max_tokens"]),
    }[path]
    async with official, claude:
        given = {name: body[name] for name in required}
        async for event in await create(model="vllm_model", stream=True, extra_body=body, **given):
            yield event.model_dump(exclude_unset=True, warnings=False)


async def by_sdk(client, sampling):
    stream = client.stream(COUNTING, **{"temperature": 0, "max_tokens": LENGTH} | sampling)
    async for chunk in stream:
        yield {"index": chunk.index, "text": chunk.text, "finish_reason": chunk.finish_reason}
    usage = stream.usage
    yield {"usage": {"prompt": usage.prompt_tokens, "completion": usage.completion_tokens}}


async def read_all(server, streams, kill_at=()):
    """Kill the engine as the stream `chat` reaches each of these counts of events.

    Streams that ended before the first kill are left out of the result.
    """
    answers, too_early = {name: [] for name in streams}, set()

    async def read(name):
        async for event in streams[name]:
            answers[name].append(event)

    async with asyncio.TaskGroup() as group:
        engine = server.engine()
        engine.suspend()  # so that all start together
        tasks = {name: group.create_task(read(name)) for name in streams}
        await eventually(lambda: server.status().open_requests == len(streams), "all to be open")
        engine.resume()
        await eventually(lambda: all(answers.values()), "all to begin", 900)
        for count in kill_at:
            await eventually(lambda c=count: len(answers["chat"]) >= c, "more of the answer", 900)
            server.kill_engine()
            if count == kill_at[0]:
                too_early = {name for name in streams if tasks[name].done()}
            assert not tasks["chat"].done()
    return {name: events for name, events in answers.items() if name not in too_early}


@pytest.mark.parametrize(
    ("model", "cases", "sampling", "kill_at", "expected"),
    [
        pytest.param(
            TOOLS,
            CASES,
            SAMPLING,
            (4, 24),
            ["tool_calls", "function_call", "tool_use"],
            marks=pytest.mark.extended,
        ),
        (REASONING, reasoning_cases(), {}, (4,), ["reasoning", "reasoning_text", "thinking_delta"]),
    ],
    ids=["tools and sampling", "reasoning"],
)
async def test_every_stream_outlives_its_engine(model, cases, sampling, kill_at, expected):
    def streams():
        return {
            **{name: by_http(gateway.url, *cases[name]) for name in cases.keys() - {"scoring"}},
            **{f"SDK {name}": by_sdk(client, fields) for name, fields in sampling.items()},
        }

    with Server({"vllm_model": model}) as server, Gateway(server.grpc) as gateway:
        async with Client(server.grpc) as client:
            undisturbed = await read_all(server, streams())
            moved = await read_all(server, streams(), kill_at)
            assert server.status().engine_restarts == len(kill_at)
            if short := undisturbed.keys() - moved.keys():  # they ended as grammars were compiled
                again = {name: each for name, each in streams().items() if name in {*short, "chat"}}
                moved |= await read_all(server, again, kill_at)
    assert moved.keys() == undisturbed.keys()
    for name, events in moved.items():
        assert_same_answer(events, undisturbed[name], ignoring=BY_THE_CACHE)
    assert [kind for kind in expected if kind not in str(moved)] == []
