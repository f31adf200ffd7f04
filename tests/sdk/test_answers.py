"""The main paths through real Triton and vLLM, against transformers."""

import asyncio
import io
import json

import numpy
import pytest
from PIL import Image

from tests.sdk.helpers import Cable, joined, read_all, until_idle
from tests.support.stack import MODEL_NAMES, PIPELINES
from tests.support.weights import TINY_BOS, TINY_EOS
from triton_vllm_client import Client, InvalidArgumentError, NotFoundError
from triton_vllm_client._replicas import replica

P = "one, two, three, four,"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.mark.parametrize("form", ["text", "token ids", "messages"])
async def test_whole_and_streamed_answers_equal_transformers(client, reference, form):
    prompt = {"text": P, "token ids": reference.token_ids(P), "messages": CHAT}[form]
    expected = reference.greedy(prompt, 6)
    stream = client.stream(prompt, temperature=0, max_tokens=6)
    whole, chunks = await asyncio.gather(
        client.generate(prompt, temperature=0, max_tokens=6), read_all(stream)
    )
    assert joined(chunks) == expected.text
    assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == ["length"]
    for answer in (whole, stream.completion()):
        assert (answer.text, answer.finish_reason) == (expected.text, "length")
        assert answer.choices[0].token_ids == expected.token_ids
        assert answer.usage.completion_tokens == 6
        assert answer.usage.total_tokens == len(expected.prompt_token_ids) + 6


async def test_adapters_run_beside_the_base_model(client, reference):
    names = ["gamma", None, "delta", ""]
    answers = await asyncio.gather(
        *(client.generate(P, model="tiny", lora=n, temperature=0, max_tokens=32) for n in names)
    )
    expected = [reference.text(P, 32, model="tiny", lora=name) for name in names]
    assert [answer.text for answer in answers] == expected
    assert len(set(expected)) == 3
    with pytest.raises(NotFoundError, match="gamma"):
        await client.generate(P, model="tiny", lora="omega")


async def test_there_is_no_hidden_cap(client):
    answer = await client.generate([7] * 2000, model="tiny", temperature=0, ignore_eos=True)
    assert (answer.usage.total_tokens, answer.finish_reason) == (2048, "length")


async def test_an_answer_that_ends_on_its_first_token(client):
    chunks = await read_all(client.stream(P, model="tiny", logit_bias={TINY_EOS: 100}))
    assert [(chunk.text, chunk.finish_reason) for chunk in chunks] == [("", "stop")]


async def test_choices_are_the_same_streamed_and_whole(client):
    options = {"n": 3, "seed": 5, "stop": [","], "max_tokens": 8, "temperature": 1.5}
    whole = await client.generate(P, **options)
    chunks = await read_all(client.stream(P, **options))
    for choice in whole.choices:
        assert joined(chunk for chunk in chunks if chunk.index == choice.index) == choice.text
    assert sorted(chunk.index for chunk in chunks if chunk.finish_reason) == [0, 1, 2]
    assert len({choice.text for choice in whole.choices}) > 1


async def test_logprobs_equal_transformers(client, reference):
    expected = reference.greedy(P, 8, model="tiny")
    stream = client.stream(P, model="tiny", logprobs=1, prompt_logprobs=0, **GREEDY)
    await read_all(stream)
    answer = stream.completion()
    (choice,) = answer.choices
    chosen = [
        at[token].logprob for at, token in zip(choice.logprobs, choice.token_ids, strict=True)
    ]
    assert chosen == pytest.approx(expected.logprobs, abs=1e-3)
    assert choice.cumulative_logprob == pytest.approx(sum(expected.logprobs), abs=1e-3)
    scored = zip(answer.prompt_logprobs, expected.prompt_token_ids, strict=True)
    scores = [at and at[token].logprob for at, token in scored]
    assert scores == pytest.approx(reference.prompt_logprobs(P, model="tiny"), abs=1e-3)


async def test_embeddings_equal_transformers(client, reference):
    embedding = await client.embed(P, model="embedder")
    assert embedding.vector == pytest.approx(reference.embedding(P), abs=1e-4)
    assert embedding.prompt_tokens == len(reference.token_ids(P, model="embedder"))


async def test_a_picture_is_seen(client):
    Image.new("RGB", (64, 64), "red").save(file := io.BytesIO(), "PNG")
    question = [{"role": "user", "content": "What colour is this? Answer in one word."}]
    answer = await client.generate(question, model="vision", images=[file.getvalue()], **GREEDY)
    assert "red" in answer.text.lower()


async def test_tokenize_gives_what_generation_sees(client, reference):
    tokens = await client.tokenize(CHAT, model="tiny")
    assert tokens.token_ids == reference.token_ids(CHAT, model="tiny")
    assert tokens.token_ids.count(TINY_BOS) == 1
    assert (await client.tokenize(P)).token_ids == reference.token_ids(P)


async def test_relay_reaches_vllms_http_app(client, reference):
    body = json.dumps({"prompt": P, **GREEDY}).encode()
    async with client.relay("/v1/completions", body, model="tiny", reply_model="shown") as reply:
        assert (reply.status, reply.content_type) == (200, "application/json")
        answer = json.loads(b"".join([piece async for piece in reply]))
    assert answer["model"] == "shown"
    assert answer["choices"][0]["text"] == reference.text(P, 8, model="tiny")


async def test_models_and_their_status(client):
    assert await client.models() == sorted([*MODEL_NAMES, *PIPELINES, "guard"])
    tiny = await client.status("tiny")
    assert (tiny.task, tiny.context_length) == ("generate", 2048)
    assert set(tiny.adapters) == {"gamma", "delta"}
    assert (await client.status("embedder")).task == "embed"
    assert await client.is_healthy()
    assert not await client.is_healthy("tinny")
    with pytest.raises(NotFoundError, match=r"no model 'tinny'.*embedder, .*tiny, vision"):
        await client.generate(P, model="tinny")


async def test_a_refused_request_fails_alone(client, reference):
    prompts = [P, [7] * 3000, numpy.array(reference.token_ids(P, model="tiny"))]
    before, too_long, after = await asyncio.gather(
        *(client.generate(each, model="tiny", **GREEDY) for each in prompts), return_exceptions=True
    )
    assert isinstance(too_long, InvalidArgumentError)
    assert "2048" in too_long.message
    assert before.text == after.text == reference.text(P, 8, model="tiny")


async def test_thousands_of_calls_share_one_connection(stack, reference, monkeypatch):
    monkeypatch.setattr(replica, "LINK_LIFETIME", 600)
    prompts = [f"{word} is a word" for word in ("apple", "Zebra", "42", "naïve")]
    expected = [reference.text(prompt, 4, model="tiny") for prompt in prompts]
    assert len(set(expected)) > 1

    async def ask(number):
        options = {"temperature": 0, "max_tokens": 4}
        if number % 3:
            return (await client.generate(prompts[number % 4], **options)).text
        return joined(await read_all(client.stream(prompts[number % 4], **options)))

    async with Cable(stack) as cable:
        async with Client(cable.address, model="tiny") as client:
            assert await asyncio.gather(*map(ask, range(2000))) == expected * 500
        assert cable.connections == 1


async def test_leaving_early_frees_the_engine(client, stack):
    before = stack.status().generated_tokens
    async for _ in client.stream(P, max_tokens=2000, ignore_eos=True):
        break
    await until_idle(stack, "vllm_model")
    assert stack.status().generated_tokens - before < 1000
