"""GGUF files and 4-bit checkpoints, made by other people's tools and served with no setting."""

import json
import re
import shutil

import numpy as np
import ollama
import pytest

from benchmarks.serving import llama_cpp
from tests.gateway.process import Gateway
from tests.support import weights
from tests.support.hub import mock_hub
from tests.support.models import MIB, Model
from tests.support.runtime import SCRIPTS, run_script
from tests.support.server import Server
from tests.support.waiting import wait_until
from triton_vllm_client import Client

TEXT = "The lighthouse keeper climbed the stairs at 6:45, lit the lamp, and wrote in his log."
LAYOUTS = ("awq", "gptq", "shuffled", "compressed")
KINDS = ("q8_0", "q4_0", "q4_k_m")
INPUT_ROUNDING = 0.08
SMALL = {"max_model_len": 1024, "kv_cache_memory_bytes": 128 * MIB}
REFUSED = {
    "cut": "cut.gguf cannot be served: it is damaged, cut off",
    "text": "text.gguf cannot be served: it is damaged, cut off or no GGUF file",
    "absent": "has no GGUF file of the kind Q2_K; it has smol-Q4_0.gguf",
    "twice": "weight_bits: the model is quantized already, by gguf",
}
CITY = {"type": "string", "enum": ["Oslo", "Rome"]}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city"}
WEATHER["parameters"] = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}


@pytest.fixture(scope="module")
def four_bits():
    source = str(weights.tiny_weights())
    return weights.made("four-bits", SCRIPTS / "make_four_bits.py", source=source)


@pytest.fixture(scope="module")
def server(four_bits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    files = {kind: llama_cpp.weights(weights.SMOLLM, kind) for kind in KINDS}
    (folder / "cut.gguf").write_bytes(files["q4_0"].read_bytes()[:-1000])
    (folder / "text.gguf").write_text("<html>Not found</html>")
    adapter = shutil.copytree(weights.adapter("gamma"), folder / "gamma")
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(weights.tiny_weights())
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    repositories = {"someone/gamma": {each.name: each for each in adapter.iterdir()}}
    repositories["someone/smol-GGUF"] = {"smol-Q4_0.gguf": files["q4_0"], "mmproj-Q4_0.gguf": None}
    sources = files | {name: four_bits / name for name in LAYOUTS}
    sources |= {"q4_0": "someone/smol-GGUF:q4_0", "absent": "someone/smol-GGUF:Q2_K"}
    sources |= {"cut": folder / "cut.gguf", "text": folder / "text.gguf", "tuned": "someone/gamma"}
    served = {name: Model({"model": source} | SMALL) for name, source in sources.items()}
    served["embedder"] = Model({"model": llama_cpp.weights(weights.MINILM, "q8_0")})
    served["twice"] = Model({"model": files["q8_0"], "weight_bits": 4})
    served["q4_0"].adapters = {"alpha": weights.adapter("alpha")}
    served["gptq"].adapters = {"gamma": "hf://someone/gamma", "gone": "hf://someone/gone"}
    served["tuned"].settings["dtype"] = "float32"
    flags = ["--on-demand", "--idle-timeout=20", "--", "--exit-on-error=false"]
    with (
        mock_hub(repositories, folder / "hub") as variables,
        Server(served, flags=flags, env=variables | {"OMP_NUM_THREADS": "1"}) as running,
    ):
        yield running


@pytest.fixture
async def sdk(server):
    async with Client(server.grpc) as client:
        yield client


@pytest.fixture(scope="module")
def official(server):
    with Gateway(server.grpc) as gateway:
        yield ollama.Client(gateway.url, trust_env=False)


async def distance(sdk, model, exact, **options):
    """The mean difference of a text's logprobs from transformers'."""
    ids = (await sdk.tokenize(TEXT, model=model)).token_ids
    answer = await sdk.generate(TEXT, model=model, max_tokens=1, prompt_logprobs=0, **options)
    found = [each[id].logprob for each, id in zip(answer.prompt_logprobs[1:], ids[1:], strict=True)]
    return np.abs(np.subtract(found, exact[1:])).mean()


@pytest.mark.extended
def test_each_family_comes_back_from_gguf_as_it_went_in(tmp_path):
    arguments = (llama_cpp.source(), tmp_path, weights.SMOLLM, weights.MINILM)
    report = json.loads(
        run_script("gguf_families.py", *arguments, TRITON_VLLM_CACHE=str(tmp_path))[-1]
    )
    assert len(report) == 9
    assert {k: e for k, e in report.items() if e["error"] > 1e-4 or e["misread"]} == {}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_four_bits_run_on_our_kernels_with_their_own_values(
    server, sdk, reference, four_bits, layout
):
    exact = reference.prompt_logprobs(TEXT, model=four_bits / f"{layout}-floats")
    unquantized = reference.prompt_logprobs(TEXT, model="tiny")
    assert await distance(sdk, layout, exact) < await distance(sdk, layout, unquantized) / 5
    assert "one by one" not in server.log


@pytest.mark.parametrize("kind", KINDS)
async def test_a_gguf_file_answers_with_its_own_values(server, sdk, reference, kind):
    exact = reference.prompt_logprobs(TEXT, model=llama_cpp.dequantized(weights.SMOLLM, kind))
    assert await distance(sdk, kind, exact) < INPUT_ROUNDING
    assert "one by one" not in server.log


async def test_adapters_serve_on_quantized_models_and_from_the_hub(sdk, reference, four_bits):
    cases = [("q4_0", "alpha", llama_cpp.dequantized(weights.SMOLLM, "q4_0"))]
    for model, lora, floats in [*cases, ("gptq", "gamma", four_bits / "gptq-floats")]:
        exact = reference.prompt_logprobs(TEXT, model=floats, lora=lora)
        assert await distance(sdk, model, exact, lora=lora) < await distance(sdk, model, exact) / 3
    assert "someone/gone" in (await sdk.status("gptq")).adapter_faults["gone"]


async def test_an_adapter_from_the_hub_brings_its_base_model(sdk, reference):
    for lora, own in ((None, "gamma"), ("", None)):
        answer = await sdk.generate(TEXT, model="tuned", lora=lora, temperature=0, max_tokens=16)
        assert answer.text == reference.text(TEXT, model="tiny", lora=own)


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_served_says_why(server, name):
    wait_until(lambda: re.search(rf"{name} did not load: .*{REFUSED[name]}", server.log), timeout=5)


def test_ollamas_client_chats_streams_calls_a_tool_and_embeds(official, reference):
    asked = {"model": "q8_0:latest", "options": {"temperature": 0, "num_predict": 60}}
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    whole = official.chat(messages=messages, **asked)
    assert whole.message.content.startswith("The capital of France is Paris.")
    assert whole.prompt_eval_count == len(reference.token_ids(messages))
    parts = list(official.chat(messages=messages, stream=True, **asked))
    assert "".join(each.message.content for each in parts) == whole.message.content
    assert [each.done for each in parts[-3:]] == [False, False, True]

    messages = [{"role": "user", "content": "Call get_weather for Oslo."}]
    asked["tools"] = [{"type": "function", "function": WEATHER}]
    called = official.chat(messages=messages, **asked).message
    assert called.tool_calls[0].function.model_dump() == {
        "name": "get_weather",
        "arguments": {"city": "Oslo"},
    }
    parts = official.chat(messages=messages, stream=True, **asked)
    assert [call for each in parts for call in each.message.tool_calls or ()] == called.tool_calls
    messages += [called, {"role": "tool", "tool_name": "get_weather", "content": "Snow"}]
    assert official.chat(messages=messages, **asked).done

    [vector] = official.embed("embedder", [TEXT]).embeddings
    assert np.dot(vector, reference.embedding(TEXT)) > 0.999
