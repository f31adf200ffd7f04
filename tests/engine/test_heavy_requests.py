"""Heavy requests get the same answers as light ones, within limits, and hold up nobody."""

import asyncio
import json
import random

import pytest

from tests.engine.streams import CHAT, COMPLETIONS, RESPONSES, exchange
from tests.gateway.samples import QUESTION
from tests.support.carrier import codec
from triton_vllm_client import Client
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Generate

WORDS = [
    " the",
    " Word",
    "it's",
    "\n\n",
    "    ",
    "日本語。",
    "1234567",
    "😀",
    ", ",
    "a" * 150,
    "</s>",
]
BALLAST = {"user": "x" * 70_000}  # makes any body heavy


def long_text(seed):
    return "".join(random.Random(seed).choices(WORDS, k=5000))


@pytest.fixture
async def client(stack):
    async with Client(stack.grpc, model="tiny") as opened:
        yield opened


async def post(client, path, body, **options):
    async with client.relay(path, json.dumps(body).encode(), **options) as reply:
        data = b"".join([piece async for piece in reply])
    assert reply.status == 200, data
    return data if body.get("stream") else json.loads(data)


@pytest.mark.parametrize("model", ["tiny", "vllm_model", "embedder"])
async def test_a_text_tokenized_in_pieces_has_the_tokens_of_the_whole(client, reference, model):
    text = long_text(model)
    expected = reference.token_ids(text, model=model)
    assert (await post(client, "/tokenize", {"prompt": text}, model=model))["tokens"] == expected
    assert list((await client.tokenize(text, model=model)).token_ids) == expected


@pytest.mark.parametrize("side", [None, "left", "right"])
async def test_a_cut_prompt_has_the_tokens_of_the_whole(client, reference, side):
    text = long_text(side)
    bos, *tokens = reference.token_ids(text, model="tiny")
    expected = {None: [bos, *tokens[-99:]], "left": tokens[-100:], "right": [bos, *tokens[:99]]}
    body = {"prompt": text, "max_tokens": 1, "return_token_ids": True}
    body |= {"truncate_prompt_tokens": 100, "truncation_side": side}
    (choice,) = (await post(client, COMPLETIONS, body))["choices"]
    assert choice["prompt_token_ids"] == expected[side]


async def test_a_cut_text_is_embedded_as_its_first_tokens(client, reference):
    text = long_text(1)
    *tokens, separator = reference.token_ids(text, model="embedder")
    body = {"input": text, "truncate_prompt_tokens": 50}
    (item,) = (await post(client, "/v1/embeddings", body, model="embedder"))["data"]
    expected = reference.embedding([*tokens[:49], separator])
    assert item["embedding"] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (CHAT, {"messages": QUESTION, "max_tokens": 9, "n": 2, "seed": 1}, "choices"),
        (COMPLETIONS, {"prompt": ["a", "b"], "max_tokens": 9, "temperature": 0}, "choices"),
        (RESPONSES, {"input": "a", "max_output_tokens": 9, "temperature": 0}, "output"),
    ],
)
async def test_a_heavy_call_is_answered_as_a_light_one(client, path, body, field):
    light, heavy = [await post(client, path, each) for each in (body, body | BALLAST)]
    assert heavy.keys() == light.keys()
    assert [each | {"id": 0} for each in heavy[field]] == [
        each | {"id": 0} for each in light[field]
    ]


@pytest.mark.parametrize("ballast", [{}, BALLAST], ids=["light", "heavy"])
async def test_logprobs_written_in_pieces_are_those_of_a_stream(client, ballast):
    body = {"messages": QUESTION, "max_tokens": 70, "ignore_eos": True, "temperature": 0}
    body |= {"logprobs": True, "top_logprobs": 2}
    (whole,) = (await post(client, CHAT, body))["choices"]
    events = (await post(client, CHAT, body | ballast | {"stream": True})).split(b"\n\n")[:-2]
    chunks = [json.loads(event[6:])["choices"][0].get("logprobs") for event in events]
    streamed = [entry for chunk in chunks if chunk for entry in chunk["content"]]
    assert len(streamed) == 70
    for got, expected in zip(whole["logprobs"]["content"], streamed, strict=True):
        assert got.keys() == expected.keys() and len(got["top_logprobs"]) == 2
        assert (got["token"], got["bytes"]) == (expected["token"], expected["bytes"])


async def test_a_long_prompts_scores_are_whole_and_spell_it(client, reference):
    prompt = "née 日本語 😀 " * 20
    body = {"prompt": [prompt] * 8, "echo": True, "logprobs": 20, "max_tokens": 0}
    reply = await post(client, COMPLETIONS, body)
    first, *expected = reference.prompt_logprobs(prompt, model="tiny")
    for choice in reply["choices"]:
        scores = choice["logprobs"]
        assert scores["token_logprobs"] == [first, *(pytest.approx(e, abs=0.05) for e in expected)]
        assert "".join(scores["tokens"][1:]) == prompt


@pytest.mark.parametrize(
    "request_",
    [
        Generate(["a"], sampling={"n": 128, "max_tokens": 500, "logprobs": 20}),
        Generate([[9] * 500], sampling={"n": 128, "prompt_logprobs": 20}),
        (CHAT, {"messages": QUESTION, "n": 128, "max_tokens": 500, "logprobs": True}),
        (COMPLETIONS, {"prompt": [[9] * 1000] * 53, "echo": True, "logprobs": 20, "stream": True}),
    ],
    ids=["answers", "scores", "chat", "prompts"],
)
async def test_too_large_a_reply_is_refused_before_any_work(stack, request_):
    if isinstance(request_, tuple):
        path, body = request_
        request_ = codec(path, body | {"top_logprobs": 20}).request
    stack.assert_idle("tiny")
    before = stack.status("tiny").prompt_tokens
    events, failure = await exchange(stack, request_, "tiny")
    assert not events and failure.error.startswith("INVALID_ARGUMENT")
    assert "max_reply_logprobs is 1048576" in failure.error
    stack.assert_idle("tiny")
    assert stack.status("tiny").prompt_tokens == before


async def test_new_requests_are_answered_while_a_huge_text_is_tokenized(stack, client):
    async with Client(stack.grpc, model="tiny") as other:
        huge = asyncio.create_task(other.tokenize("some words " * 1_400_000))
        while not (await client.status()).open_requests:
            assert not huge.done()
        for _ in range(3):
            await client.generate("a", max_tokens=1)
        assert not huge.done()
        huge.cancel()
    await asyncio.to_thread(stack.assert_idle, "tiny")


async def test_a_hang_up_frees_every_prompt_of_a_heavy_call(stack, client):
    body = {"prompt": ["a"] * 300, "max_tokens": 2000, "ignore_eos": True}
    call = asyncio.create_task(post(client, COMPLETIONS, body))
    while not (await client.status()).running:
        assert not call.done()
    call.cancel()
    await asyncio.to_thread(stack.assert_idle, "tiny")


@pytest.mark.extended
async def test_a_text_with_too_many_tokens_to_count_is_the_callers_fault(client):
    with pytest.raises(InvalidArgumentError, match="send it in parts"):
        await client.tokenize("qz " * 3_000_000)
