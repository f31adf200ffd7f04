"""Models without a carrier: real Triton ensembles that show only some of the model's tensors."""

import asyncio

import pytest

from tests.sdk.helpers import Cable, joined, logged_requests, read_all, until_idle
from tests.support.scripted_engine import answer
from tests.support.server import Model, Server, scripted
from triton_vllm_client import (
    Client,
    FailedPreconditionError,
    NotFoundError,
    UnavailableError,
)
from triton_vllm_protocol import tensors

CONTRACT_OUTPUTS = [
    *("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens")
]
CONTRACT_INPUTS = [
    *("text_input", "image", "stream", "sampling_parameters", "exclude_input_in_output"),
    *("embedding_request", *(f"return_{output}" for output in CONTRACT_OUTPUTS)),
]


def ensemble(inputs, outputs=(), step="vllm_model"):
    outputs = ["text_output", *outputs]

    def declare(kind, name, spec, more=""):
        datatype = spec.datatype.replace("BYTES", "STRING")
        return (
            f'{kind} [{{ name: "{name}" data_type: TYPE_{datatype} dims: {spec.length} {more} }}]'
        )

    def connect(kind, names):
        return [f'{kind}_map {{ key: "{name}" value: "{name}" }}' for name in names]

    lines = [
        'platform: "ensemble"',
        *(declare("input", name, tensors.INPUTS[name], "optional: true") for name in inputs),
        *(declare("output", name, tensors.OUTPUTS[name]) for name in outputs),
        f'ensemble_scheduling {{ step [{{ model_name: "{step}" model_version: -1',
        *connect("input", inputs),
        *connect("output", outputs),
        "}] }",
    ]
    return Model(None, model_py=None, config="\n".join(lines))


def all_but_the_carrier():
    inputs = [name for name in tensors.INPUTS if name != "carrier"]
    return ensemble(inputs, [*tensors.OPTIONAL_OUTPUTS, "control_reply"])


@pytest.fixture(scope="module")
def server():
    models = {
        "vllm_model": scripted(["gamma"], enable_log_requests=True),
        "embedder": scripted(runner="pooling", enable_log_requests=True),
        "contract": ensemble(CONTRACT_INPUTS, CONTRACT_OUTPUTS),
        "contract_embedder": ensemble(CONTRACT_INPUTS, CONTRACT_OUTPUTS, "embedder"),
        "bare": ensemble(["text_input"]),
        "wide": all_but_the_carrier(),
        "no_text": ensemble(["messages"]),
    }
    # Triton counts a request that failed inside an ensemble as in flight, and would wait for it.
    with Server(models, flags=["--drain-timeout", "1"]) as running:
        yield running


@pytest.fixture
async def client(server):
    async with Client(server.grpc, model="contract") as opened:
        yield opened


@pytest.mark.parametrize("model", ["contract", "wide"])
async def test_whole_and_streamed_choices(client, model):
    options = {"model": model, "n": 2, "max_tokens": 30, "lora": "gamma"}
    prompt = "three words !delay=0.005"
    chunks = await read_all(stream := client.stream(prompt, **options))
    assert len(chunks) > 2
    for result in (stream.completion(), await client.generate(prompt, **options)):
        assert [(choice.text, choice.finish_reason) for choice in result.choices] == [
            (answer(prompt, 30, "gamma", index), "length") for index in (0, 1)
        ]
        assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (3, 60)


@pytest.mark.parametrize("model", ["vllm_model", "wide"])
async def test_a_client_is_one_caller_unless_a_call_names_another(server, model, monkeypatch):
    monkeypatch.setattr("triton_vllm_client._replicas.replica.LINK_LIFETIME", -1)
    async with Client(server.grpc, model=model) as one, Client(server.grpc, model=model) as other:
        await one.generate("p", request_id=f"{model} 0")
        await one.status()  # which renews its link
        await read_all(one.stream("p", request_id=f"{model} 1", background=True))
        await other.generate("p", request_id=f"{model} 2")
        await one.generate("p", request_id=f"{model} 3", caller="alice")
    lines = await asyncio.to_thread(logged_requests, server, [f"{model} {n}" for n in range(4)])
    first, renewed, another, named = (line["caller"] for line in lines)
    assert first == renewed != another and named == "alice"
    assert [line["class"] == "background" for line in lines] == [False, True, False, False]


async def test_embedding_names_its_caller_and_takes_a_priority(server, client):
    turn = {"caller": "bob", "background": True}
    await client.embed("p", model="embedder", request_id="embedding", priority=3, **turn)
    [line] = await asyncio.to_thread(logged_requests, server, ["embedding"])
    assert (line["caller"], line["class"]) == ("bob", "background")
    assert await client.embed("p", model="contract_embedder", priority=3)


async def test_there_is_no_hidden_cap(client):
    words = "word " * 40
    assert (await client.generate(f"!say={words}")).text == words


async def test_many_calls_and_a_refused_one_share_the_stream(client):
    prompts = [f"prompt {number}" for number in range(200)]
    refused, *answers = await asyncio.gather(
        client.generate("p", lora="omega"),
        *(client.generate(prompt, max_tokens=3, request_id="same") for prompt in prompts),
        return_exceptions=True,
    )
    assert isinstance(refused, NotFoundError)
    assert [each.text for each in answers] == [answer(prompt, 3) for prompt in prompts]


async def test_embeddings(client):
    direct = await client.embed("a text", model="embedder", dimensions=3)
    assert await client.embed("a text", model="contract_embedder", dimensions=3) == direct


async def test_an_embeddings_adapter_reaches_the_model_behind_an_ensemble(client):
    with pytest.raises(NotFoundError, match="omega"):
        await client.embed("a text", model="contract_embedder", lora="omega")


async def test_a_model_with_only_text_in_and_text_out(client):
    result = await client.generate("prompt", model="bare")
    assert (result.text, result.finish_reason) == (answer("prompt"), "unknown")
    assert joined(await read_all(client.stream("prompt", model="bare"))) == result.text


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda client: client.generate([1, 2]), "cannot take token ids"),
        (lambda client: client.generate([{"role": "user"}]), "cannot take chat messages"),
        (lambda client: client.generate("p", prompt_logprobs=0), "cannot return prompt_logprobs"),
        (lambda client: client.tokenize("p"), "cannot tokenize"),
        (lambda client: client.rerank("query", ["document"]), "cannot rerank"),
        (lambda client: client.generate("p", model="bare", images=[b"x"]), "take pictures"),
        (lambda client: client.generate("p", model="no_text"), "not a language model"),
    ],
)
async def test_what_the_model_cannot_do_is_said(client, call, words):
    with pytest.raises(FailedPreconditionError, match=words):
        await call(client)


async def test_further_tensors_are_used_where_they_are_listed(client, server):
    chat = [{"role": "user", "content": "hello"}]
    result = await client.generate(chat, model="wide", max_tokens=3)
    assert (result.text, result.choices[0].token_ids) == (answer("hello", 3), [0, 1, 2])
    assert (await client.generate([4, 5], model="wide", max_tokens=3)).text == answer("4 5", 3)
    assert (await client.status("wide")).adapters == ("gamma",)
    async for _ in client.stream("endless !delay=0.05", model="wide", max_tokens=90_000):
        break
    await until_idle(server, "vllm_model")


async def test_status_says_only_what_triton_knows(client):
    status = await client.status()
    assert (status.name, status.healthy, status.context_length) == ("contract", True, 0)


async def test_a_cut_stream_is_not_continued(server):
    async with Cable(server) as cable, Client(cable.address, model="contract") as client:
        await anext(stream := client.stream("slow !delay=0.05", max_tokens=200))
        cable.cut()
        with pytest.raises(UnavailableError, match="lost the connection"):
            await read_all(stream)
        assert (await client.generate("next", max_tokens=3)).text == answer("next", 3)
