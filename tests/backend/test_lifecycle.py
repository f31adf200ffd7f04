"""One real engine, in a repository written for NVIDIA's backend, through all that can befall it."""

import asyncio
import json
import shutil
import signal

import httpx
import pytest

from tests.support.models import Model, tiny
from tests.support.plain import PlainClient
from tests.support.processes import is_alive, tree
from tests.support.server import Server
from tests.support.waiting import eventually
from tests.support.weights import adapter, make_adapter, tiny_weights

P = "a long prompt fills blocks of the prefix cache. " * 12
GREEDY = {"temperature": 0, "max_tokens": 24}
LONG = {"temperature": 0, "max_tokens": 1500}

NVIDIAS_CONFIG = """
backend: "vllm"
instance_group [{ count: 1, kind: KIND_MODEL }]
parameters { key: "REPORT_CUSTOM_METRICS" value { string_value: "true" } }
parameters { key: "ENABLE_VLLM_HEALTH_CHECK" value { string_value: "true" } }
input [{ name: "text_input", data_type: TYPE_STRING, dims: [1] }]
"""
ENSEMBLE_CONFIG = """
platform: "ensemble"
input [
  { name: "question", data_type: TYPE_STRING, dims: [1] },
  { name: "settings", data_type: TYPE_STRING, dims: [1] }
]
output [{ name: "reply", data_type: TYPE_STRING, dims: [-1] }]
ensemble_scheduling { step [{
  model_name: "vllm_model"
  model_version: -1
  input_map { key: "text_input" value: "question" }
  input_map { key: "sampling_parameters" value: "settings" }
  output_map { key: "text_output" value: "reply" }
}]}
"""
BLS_CONFIG = """
backend: "python"
input [
  { name: "text_input", data_type: TYPE_STRING, dims: [1] },
  { name: "sampling_parameters", data_type: TYPE_STRING, dims: [1] }
]
output [{ name: "text_output", data_type: TYPE_STRING, dims: [-1] }]
instance_group [{ kind: KIND_CPU }]
"""
BLS_MODEL = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = [*request.inputs(), pb_utils.Tensor("stream", np.array([True]))]
        call = pb_utils.InferenceRequest(
            model_name="vllm_model", inputs=inputs, requested_output_names=["text_output"]
        )
        responses = call.exec(decoupled=True)
        text = b"".join(out.as_numpy()[0] for each in responses for out in each.output_tensors())
        output = pb_utils.Tensor("text_output", np.array([text], dtype=object))
        return pb_utils.InferenceResponse([output])
"""


@pytest.fixture(scope="module")
def running():
    old_keys = {"disable_log_requests": True, "enable_lora": "true", "gpu_memory_utilization": 0.5}
    settings = tiny(model="weights", max_loras=2, stall_timeout=8, **old_keys).settings
    models = {
        "vllm_model": Model(settings, model_py=None, config=NVIDIAS_CONFIG),
        "pipeline": Model(None, model_py=None, config=ENSEMBLE_CONFIG),
        "scripting": Model(None, model_py=BLS_MODEL, config=BLS_CONFIG),
    }
    explicit = ["--allow-admin", "--", "--model-control-mode=explicit", "--load-model=*"]
    server = Server(models, flags=explicit)
    shutil.copytree(tiny_weights(), server.version_folder() / "weights")
    with server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.assert_idle("vllm_model")


@pytest.fixture
async def client(server):
    async with PlainClient(server.grpc) as plain:
        yield plain


def ask(client, lora=None, sampling=GREEDY, **fields):
    sampling = sampling | {"lora_name": lora}
    return client.send(text_input=P, stream=True, sampling_parameters=sampling, **fields)


async def publish(server, broken=(), **table):
    """Write multi_lora.json and wait until the model has taken it in."""
    (server.version_folder() / "multi_lora.json").write_text(json.dumps(table, default=str))
    expected = (tuple(sorted(table.keys() - broken)), tuple(sorted(broken)))
    await eventually(lambda: ((now := server.status()).adapters, now.broken_adapters) == expected)


async def test_it_serves_as_an_ensemble_step_and_from_bls(client, reference):
    expected = reference.text(P, 24, model="tiny")
    datatypes = {"question": "BYTES", "settings": "BYTES"}
    step = await client.ask(model="pipeline", question=P, settings=GREEDY, datatypes=datatypes)
    assert step.column("reply") == [[P + expected]]
    # If the ensemble held on to a failed request, the reload below would never end.
    failed = await client.ask(model="pipeline", question=P, settings={"n": 0}, datatypes=datatypes)
    assert "INVALID_ARGUMENT: n must be" in failed.error
    scripted = await client.ask(model="scripting", text_input=P, sampling_parameters=GREEDY)
    assert scripted.text == expected


async def test_adapters_come_change_and_go_live(server, client, reference):
    gamma, delta = (reference.text(P, 24, model="tiny", lora=each) for each in ("gamma", "delta"))
    folder = server.version_folder() / "tuned"
    shutil.copytree(adapter("gamma"), folder)
    await publish(server, tuned="tuned")  # the file's first appearance, with a relative path
    undisturbed = await ask(client, "tuned", LONG).result()
    assert undisturbed.text.startswith(gamma.removesuffix("\ufffd"))

    server.kill_engine(how=signal.SIGSTOP)  # so that this request is open across the change
    running = ask(client, "tuned", LONG)
    await eventually(lambda: server.status().open_requests == 1)
    loads = server.log.count("'tuned' is loaded")
    shutil.copytree(adapter("delta"), folder, dirs_exist_ok=True)
    await asyncio.sleep(1.5)
    server.kill_engine(how=signal.SIGCONT)
    await eventually(lambda: server.log.count("'tuned' is loaded") > loads)
    assert (await ask(client, "tuned").result()).text == delta != gamma
    assert (await running.result()).text == undisturbed.text

    (server.version_folder() / "multi_lora.json").write_text('{"tuned": "tu')
    await eventually(lambda: "the adapters stay as they are" in server.log)
    assert (await ask(client, "tuned").result()).text == delta
    await publish(server)
    assert (await ask(client, "tuned").result()).error.startswith("NOT_FOUND: ")


async def test_broken_adapters_harm_only_their_own_requests(server, client, reference, tmp_path):
    torn = shutil.copytree(adapter("gamma"), tmp_path / "torn") / "adapter_model.safetensors"
    torn.write_bytes(torn.read_bytes()[:500])
    causes = {
        "missing": (tmp_path / "nowhere", "does not exist"),
        "empty": (tmp_path, "has no adapter_config.json"),
        "typo": (5, "not the path"),
        "torn": (torn.parent, "half written"),
        "big": (make_adapter(seed=6, rank=600), "max_lora_rank"),
        "narrow": (make_adapter(seed=7, hidden_size=32), "another model"),
    }
    restarts = server.status().engine_restarts
    folders = {name: folder for name, (folder, _) in causes.items()}
    await publish(server, causes.keys(), good=adapter("gamma"), **folders)
    for name, (_, cause) in causes.items():
        error = (await ask(client, name).result()).error
        assert error.startswith("FAILED_PRECONDITION: ") and cause in error
        assert str(tmp_path) not in error
    expected = reference.text(P, 24, model="tiny", lora="gamma")
    assert (await ask(client, "good").result()).text == expected
    assert server.status().engine_restarts == restarts


async def test_more_adapters_than_slots_generate_and_score(server, client, reference):
    names = ["gamma", "delta", "head"]
    await publish(server, **{name: adapter(name) for name in names})
    cases = [*names, None] * 3
    calls = [ask(client, lora, return_prompt_logprobs=True) for lora in cases]
    last_token = str(reference.token_ids(P, model="tiny")[-1])
    for call, lora in zip(calls, cases, strict=True):
        assert (await call.result()).error is None
        assert call.text == reference.text(P, 24, model="tiny", lora=lora)
        score = json.loads(call.responses[0]["prompt_logprobs"][0])[-1][last_token]["logprob"]
        expected = reference.prompt_logprobs(P, model="tiny", lora=lora)[-1]
        assert score == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    "how",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.extended)],
    ids=["killed", "frozen"],
)
async def test_the_engine_is_rebuilt_with_its_adapters(server, client, reference, how):
    await publish(server, kept=adapter("gamma"))
    before, engine, count = server.status(), server.engine(), len(server.processes())
    call = await ask(client, "kept", LONG | {"temperature": 1, "n": 64}).started()
    weights = server.version_folder() / "weights" / "model.safetensors"
    hidden = weights.rename(weights.with_suffix(".away"))  # or the outage is over too soon to see
    server.kill_engine(how=how)
    assert (await call.closed()).error.startswith("UNAVAILABLE: the engine stopped")
    assert server.status().state == "recovering"
    assert (await ask(client).result()).error.startswith("UNAVAILABLE: ")
    hidden.rename(weights)
    await asyncio.to_thread(server.wait_until_serving)
    expected = reference.text(P, 24, model="tiny", lora="gamma")
    assert (await ask(client, "kept").result()).text == expected
    assert not is_alive(engine) and len(server.processes()) == count
    assert server.status().engine_restarts == before.engine_restarts + 1
    tokens = "vllm:generation_tokens_total"
    await eventually(lambda: server.metric(tokens) > before.generated_tokens + 24)


async def test_a_reload_ends_the_old_processes_and_gives_the_same_answers(server):
    async def order(verb):
        async with httpx.AsyncClient(timeout=300, trust_env=False) as http:
            return await http.post(f"{server.http}/v2/repository/models/vllm_model/{verb}")

    async def stream():
        async with PlainClient(server.grpc) as client:  # while open, it would hold the model
            return (await ask(client).result()).text

    first, old = await stream(), [server.stub(), *tree(server.front_end())]
    (await order("unload")).raise_for_status()
    await eventually(lambda: not any(map(is_alive, old)), "the old processes to exit")

    settings = server.version_folder() / "model.json"
    good = settings.read_text()
    settings.write_text(good.replace("max_loras", "max_modle_len"))
    refusal = (await order("load")).json()["error"]
    assert "unknown key 'max_modle_len'; did you mean 'max_model_len'?" in refusal

    settings.write_text(good)
    (await order("load")).raise_for_status()
    assert await stream() == first != ""
    assert server.engine().cpu_affinity() == server.triton().cpu_affinity()
