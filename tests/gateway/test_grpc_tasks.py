"""Every task and pipeline gives through the gateway's gRPC port what it gives on Triton's."""

import json

import numpy
import pytest
import tritonclient.grpc.aio as tritonclient

from tests.gateway.process import Gateway
from tests.gateway.samples import png
from tests.support.runtime import ROOT
from triton_vllm_client import Client

CHAT = [{"role": "user", "content": "Name a colour."}]
GREEDY = {"temperature": 0, "max_tokens": 6}
SPEECH = ROOT / "tests" / "support" / "speech" / "english.flac"


async def streamed(client, **options):
    async with client.stream(CHAT, **GREEDY, **options) as stream:
        assert len([chunk async for chunk in stream]) > 1
        return stream.completion()


async def by_tensors(client):
    async with client.infer(
        {"text_input": "One, two,"}, model="guarded", parameters=GREEDY
    ) as results:
        return [result.as_numpy("text_output").tolist() async for result in results]


async def relayed(client):
    body = json.dumps({"messages": CHAT, **GREEDY}).encode()
    async with client.relay("/v1/chat/completions", body) as reply:
        return json.loads(b"".join([piece async for piece in reply]))["choices"]


CALLS = {
    "logprobs": lambda c: c.generate("One, two,", logprobs=2, prompt_logprobs=1, **GREEDY),
    "choices": lambda c: c.generate("One,", n=3, seed=1, max_tokens=4, lora="alpha"),
    "stream": streamed,
    "reasoning": lambda c: c.generate(CHAT, model="thinker", reasoning=True),
    "picture": lambda c: c.generate(CHAT, model="vision", images=[png("red")], **GREEDY),
    "embed": lambda c: c.embed("a cat", model="embedder"),
    "rerank": lambda c: c.rerank("cats", ["a cat"], model="reranker"),
    "labels": lambda c: c.classify(CHAT, labels=["Red", "Dark green"]),
    "classify": lambda c: c.classify("It came late", model="classifier"),
    "transcribe": lambda c: c.transcribe(SPEECH.read_bytes(), model="whisper"),
    "tokenize": lambda c: c.tokenize(CHAT),
    "relay": relayed,
    "map": lambda c: c.map(["One,", "Two,"], progress=False, **GREEDY),
    "pipeline": lambda c: c.generate("What is Triton?", model="retrieval", **GREEDY),
    "ensemble": lambda c: c.generate("One, two,", model="guarded", **GREEDY),
    "tensors": by_tensors,
}


@pytest.fixture(scope="module")
def door(stack, tmp_path_factory):
    flags = ("--grpc-port", 0, "--database", tmp_path_factory.mktemp("door") / "db")
    with Gateway(stack.grpc, *flags) as running:
        yield running


@pytest.mark.parametrize("name", CALLS)
async def test_the_sdk_has_every_feature(stack, door, name):
    async with Client(stack.grpc) as direct, Client(door.grpc) as relaying:
        await CALLS[name](direct)  # so that both find the same in the cache
        assert await CALLS[name](relaying) == await CALLS[name](direct)


async def test_nvidias_client_library_works_as_its_sample_uses_it(door, reference):
    def tensor(name, value, datatype="BYTES"):
        made = tritonclient.InferInput(name, [1], datatype)
        return made.set_data_from_numpy(
            numpy.array([value], object if datatype == "BYTES" else bool)
        )

    async def requests():
        sampling = {"temperature": "0", "max_tokens": "6"}
        for number, prompt in enumerate(prompts):
            inputs = [tensor("text_input", prompt.encode()), tensor("stream", False, "BOOL")]
            inputs.append(tensor("sampling_parameters", json.dumps(sampling).encode()))
            inputs.append(tensor("exclude_input_in_output", True, "BOOL"))
            outputs = [tritonclient.InferRequestedOutput("text_output")]
            ids = {"model_name": "vllm_model", "request_id": str(number)}
            yield {**ids, "inputs": inputs, "outputs": outputs, "parameters": sampling}

    prompts, texts = ["Hello, my name is", "The capital of France is"], {}
    async with tritonclient.InferenceServerClient(door.grpc) as client:
        assert await client.is_model_ready("vllm_model")
        async for result, error in client.stream_infer(requests()):
            assert error is None
            texts[int(result.get_response().id)] = result.as_numpy("text_output")[0].decode()
    assert texts == {number: reference.text(each, 6) for number, each in enumerate(prompts)}
