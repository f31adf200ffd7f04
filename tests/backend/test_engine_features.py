"""Engine settings that each need an engine of their own, and the long passes."""

import asyncio
import json
import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, Phase, given, settings

from tests.backend.strategies import tensor_inputs
from tests.support.models import tiny
from tests.support.plain import PlainClient
from tests.support.runtime import SCRIPTS, runtime_python
from tests.support.server import Server, StartError
from tests.support.weights import tiny_weights

pytestmark = pytest.mark.extended

P = "one, two, three, one, two, three, one, two,"
GREEDY = {"temperature": 0, "max_tokens": 48}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    untokenized = shutil.copytree(
        tiny_weights(), folder / "bare", ignore=shutil.ignore_patterns("tokenizer*")
    )
    tokenizer = shutil.copytree(tiny_weights(), folder / "tokenizer")
    config = json.loads((tokenizer / "tokenizer_config.json").read_text())
    del config["chat_template"]
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(config))
    quantize = [runtime_python(), SCRIPTS / "quantize.py", tiny_weights(), folder / "int8"]
    subprocess.run(quantize, check=True)
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    models = {
        "vllm_model": tiny(["gamma"], model=untokenized, tokenizer=tokenizer),
        "speculative": tiny(speculative_config=ngram),
        "pooled": tiny(runner="pooling", convert="embed", pooler_config={"pooling_type": "MEAN"}),
        "quantized": tiny(model=folder / "int8"),
    }
    with Server(models) as running:
        yield running


@pytest.fixture
async def client(server):
    async with PlainClient(server.grpc) as plain:
        yield plain


@pytest.mark.parametrize("model", ["vllm_model", "speculative"])
async def test_a_separate_tokenizer_and_speculation_change_no_text(client, reference, model):
    call = await client.ask(model=model, text_input=P, sampling_parameters=GREEDY, stream=True)
    assert call.text == reference.text(P, 48, model="tiny")


async def test_a_model_without_a_chat_template_gets_a_plain_one(client):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    call = await client.ask(messages=messages, exclude_input_in_output=False)
    assert call.text.startswith("<s>System: Be brief.\nUser: Hi\nAssistant:")


async def test_generative_weights_serve_embeddings_as_a_second_model(client, reference):
    call = await client.ask(model="pooled", embedding_request={"input": P})
    assert json.loads(call.text) == pytest.approx(reference.embedding(P, model="tiny"), abs=1e-3)


async def test_an_int8_checkpoint_scores_close_to_the_original(client, reference):
    call = await client.ask(model="quantized", text_input=P, return_prompt_logprobs=True)
    places = json.loads(call.responses[0]["prompt_logprobs"][0])[1:]
    ids = reference.token_ids(P, model="tiny")[1:]
    scores = [place[str(token)]["logprob"] for place, token in zip(places, ids, strict=True)]
    expected = reference.prompt_logprobs(P, model="tiny")[1:]
    assert scores != pytest.approx(expected, abs=1e-3)
    assert sum(scores) == pytest.approx(sum(expected), rel=0.03)


async def test_memory_levels_off_over_repeated_jobs(server, client):
    def footprint():
        stub = server.stub()
        regions = {each.path for each in stub.memory_maps() if each.path.startswith("/dev/shm/")}
        return stub.memory_info().rss, sum(map(os.path.getsize, filter(os.path.exists, regions)))

    footprints = []
    for _ in range(5):
        calls = [
            client.send(text_input=f"{row} {P}", sampling_parameters=GREEDY, stream=True)
            for row in range(200)
        ]
        assert not any([(await call.result()).error for call in calls])
        footprints.append(footprint())
    (memory, shared), (later_memory, later_shared) = footprints[1], footprints[-1]
    assert later_memory < memory * 1.02 and 0 < later_shared <= shared * 2


def test_thousands_of_mistyped_requests_leave_the_engine_serving(server, reference):
    requests = []

    @settings(max_examples=10_000, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(tensor_inputs)
    def collect(inputs):
        requests.append(inputs)

    async def send_all():
        async with PlainClient(server.grpc) as client:
            calls = []
            for start in range(0, len(requests), 200):
                calls += [
                    client.send(**each) for each in map(spread, requests[start : start + 200])
                ]
                await asyncio.gather(*(call.result() for call in calls[start:]))
            return calls, await client.ask(text_input=P, sampling_parameters=GREEDY, stream=True)

    def spread(inputs):
        inputs = inputs | {"timeout_seconds": 60.0}
        return inputs | ({"messages": inputs["messages"][0]} if "messages" in inputs else {})

    collect()
    calls, last = asyncio.run(send_all())
    endings = [call.error.partition(":")[0] if call.error else "OK" for call in calls]
    print({ending: endings.count(ending) for ending in set(endings)})
    strange = [
        (call.error, inputs)
        for call, ending, inputs in zip(calls, endings, requests, strict=True)
        if ending not in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")
    ]
    assert strange == [] and endings.count("OK") > 200
    assert last.text == reference.text(P, 48, model="tiny")
    assert server.status().engine_restarts == 0


@pytest.mark.parametrize(
    ("settings", "instances", "complaint"),
    [
        ({"distributed_executor_backend": "ray"}, 1, "Ray needs GPUs"),
        ({"tensor_parallel_size": 2}, 2, "count: 1, kind: KIND_MODEL"),
        ({"max_model_len": 5.5}, 1, "model.json: max_model_len"),
        ({"api_key": "secret"}, 1, "unknown key 'api_key'"),
    ],
)
def test_settings_that_cannot_work_fail_the_load(settings, instances, complaint):
    model = tiny(**settings)
    model.config = model.config.replace("count: 1", f"count: {instances}")
    with pytest.raises(StartError, match=complaint), Server({"vllm_model": model}):
        pass
