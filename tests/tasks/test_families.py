"""Each family's markup, through vLLM's real parsers, with no setting but the model."""

import json

import pytest

from tests.support.families import FAMILIES, THOUGHT, TOOLS
from tests.support.models import parrot
from tests.support.server import Server
from triton_vllm_client import Client, InvalidArgumentError

QUESTION = [{"role": "user", "content": "How is Oslo?"}]


@pytest.fixture(scope="module")
def server():
    models = {name: parrot(name) for name in FAMILIES}
    models["unparsed"] = parrot("qwen3", reasoning_parser="", enable_auto_tool_choice=False)
    models["overruled"] = parrot("qwen2.5", tool_call_parser="pythonic")
    models["misfit"] = parrot("qwen2.5", tool_call_parser="llama3_json")
    with Server(models, flags=["--on-demand", "--idle-timeout", "5"]) as running:
        yield running


@pytest.fixture
async def sdk(server):
    async with Client(server.grpc) as client:
        yield client


@pytest.mark.parametrize("name", FAMILIES)
async def test_calls_and_reasoning_are_parsed(sdk, name):
    options = {"model": name, "tools": TOOLS, "temperature": 0, "max_tokens": 50}
    async for _ in (stream := sdk.stream(QUESTION, **options)):
        pass
    for answer in (await sdk.generate(QUESTION, **options), stream.completion()):
        calls = [(each.name, json.loads(each.arguments)) for each in answer.tool_calls]
        assert (answer.text.strip(), calls) == ("", [("weather", {"city": "Oslo"})])
        assert answer.reasoning.strip() == (THOUGHT if THOUGHT in FAMILIES[name].says else "")


async def test_model_json_wins(server, sdk):
    answer = await sdk.generate(QUESTION, model="unparsed", reasoning=True)
    assert answer.text.startswith("<think>") and not answer.reasoning
    with pytest.raises(InvalidArgumentError, match="enable_auto_tool_choice"):
        await sdk.generate(QUESTION, model="unparsed", tools=TOOLS)
    assert not (await sdk.generate(QUESTION, model="overruled", tools=TOOLS)).tool_calls
    assert "overruled: tool_call_parser: pythonic" in server.log


async def test_a_parser_that_does_not_fit_gives_way_to_ours(server, sdk):
    answer = await sdk.generate(QUESTION, model="misfit", tools=TOOLS, temperature=0)
    assert [each.name for each in answer.tool_calls] == ["weather"]
    assert (await sdk.generate(QUESTION, model="misfit", reasoning=True)).text
    assert "the parser llama3_json does not fit" in server.log
