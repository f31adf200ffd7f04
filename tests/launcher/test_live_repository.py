"""Folders come, change and go under a running server, and one model's trouble is its own."""

import asyncio
import dataclasses
import json
import shutil
from dataclasses import replace

import httpx
import pytest

from tests.launcher.launch import generate, refusal, repository, run
from tests.support.endpoints import free_port
from tests.support.models import Model, scripted
from tests.support.plain import PlainClient
from tests.support.processes import is_alive
from tests.support.scripted_engine import answer
from tests.support.server import Server
from tests.support.waiting import eventually, wait_until
from tests.support.weights import hollow_weights
from triton_vllm_server.config.server_folder import ServerFolder

TENSORS = """
input [{ name: "text_input" data_type: TYPE_STRING dims: [1] }]
output [{ name: "text_output" data_type: TYPE_STRING dims: [1] }]
"""
PARROT = """
import pathlib, numpy, triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.word = pathlib.Path(__file__).with_name("word.txt").read_text()

    def execute(self, requests):
        word = pb.Tensor("text_output", numpy.array([self.word], dtype=object))
        return [pb.InferenceResponse([word]) for _ in requests]
"""
ENSEMBLE = f"""platform: "ensemble" {TENSORS}
ensemble_scheduling {{ step [{{
  model_name: "parrot" model_version: -1
  input_map {{ key: "text_input" value: "text_input" }}
  output_map {{ key: "text_output" value: "text_output" }}
}}] }}
"""


@pytest.fixture(scope="module")
def server():
    port = free_port()
    with Server({"steady": scripted()}, flags=["--gateway-port", port], verbose=False) as server:
        server.gateway = f"http://127.0.0.1:{port}"
        yield server


@pytest.fixture(autouse=True)
def log_for_a_failed_test(server):
    yield
    print(server.log[-8000:])


def add(server, name, model):
    model.write(server.repository / name)
    server.wait_until_serving(name)
    return server.repository / name


def get(url):
    return httpx.get(url, trust_env=False, verify=False, timeout=60)


def listed(server):
    return {model["id"] for model in get(f"{server.gateway}/v1/models").json().get("data", ())}


def check(server):
    result = run("--check", f"--url={server.grpc}", "--check-timeout=60")
    return result.returncode, result.stdout + result.stderr


def engines(server):
    """How many hold memory, with those of models that Triton no longer shows."""
    temporary = server.triton().environ()["TMPDIR"]
    folder = ServerFolder.of(server.triton().pid).path.name
    return len(list((server.folder / temporary / folder).glob("*.claim")))


def wait_for_line(server, words):
    wait_until(lambda: words in server.log, repr(words), 180)


async def test_a_model_comes_drains_goes_and_returns_beside_an_idle_stream(server):
    folder = await asyncio.to_thread(add, server, "guest", scripted())
    await eventually(lambda: "guest" in listed(server), "the listing")
    before = engines(server)
    async with PlainClient(server.grpc, "guest") as idle:
        running = await idle.send(text_input="!delay=0.25", stream=True).started()
        shutil.rmtree(folder)
        await eventually(lambda: listed(server) == {"steady"}, "the listing")
        assert (await running.result()).text == answer("!delay=0.25")
        await eventually(lambda: engines(server) == before - 1, "its engine to stop")
        assert check(server) == (0, "steady: serving\n")
        assert get(f"{server.gateway}/health").status_code == 200
        assert get(f"{server.http}/v2/health/ready").status_code == 200

        await asyncio.to_thread(add, server, "guest", scripted(model="returned"))
        assert (await idle.ask(text_input="Hi")).text == "Hi" + answer("Hi")
        (folder / "1" / "model.json").write_text('{"model": "edited"}')
        await eventually(lambda: server.status("guest").source == "edited", "the edit")
        await eventually(lambda: engines(server) == before, "one engine for it")
    shutil.rmtree(folder)
    await eventually(lambda: server.stub("guest") is None, "its processes to end")


def test_a_removal_does_not_wait_for_another_models_load(server):
    folder = add(server, "leaver", scripted())
    slow = server.repository / "slow"
    dataclasses.replace(scripted(), files={"hang_build": "downloading"}).write(slow)
    wait_until(lambda: server.stub("slow") and "leaver" in listed(server), "the load", 180)
    shutil.rmtree(folder)
    wait_until(lambda: listed(server) == {"steady"}, "the listing")
    assert check(server) == (0, "steady: serving\n")
    assert get(f"{server.gateway}/health").status_code == 200
    (slow / "1" / "hang_build").unlink()
    server.wait_until_serving("slow")
    shutil.rmtree(slow)
    wait_until(lambda: listed(server) == {"steady"}, "the listing")


def test_settings_and_adapters_change_in_place_and_the_rest_by_a_reload(server):
    folder = add(server, "edited", scripted())
    stub = server.stub("edited")
    (tuned := folder / "1" / "tuned").mkdir()
    (tuned / "adapter_config.json").write_text("{}")
    (tuned / "adapter_model.safetensors").write_bytes(hollow_weights())
    edit = scripted({"tuned": "tuned"}, model="second")
    replace(edit, config=None, model_py=None).write(folder)  # to touch those is to reload
    wait_until(lambda: server.status("edited").adapters == ("tuned",), "the adapter")
    wait_until(lambda: server.status("edited").source == "second", "the edit")

    config = (folder / "config.pbtxt").read_text()
    for mistake, cause in [
        ('name: "another"', "directory name must equal model name"),
        ("instance_gruop {}", 'no field named "instance_gruop"'),
        ("sequence_batching {}", "remove sequence_batching"),
    ]:
        (folder / "config.pbtxt").write_text(config + mistake)
        wait_for_line(server, cause)
    (folder / "config.pbtxt").write_text(config)
    (folder / "2").mkdir()
    shutil.copy(folder / "1" / "model.py", folder / "2")
    wait_for_line(server, "edited serves as before: model.json is missing")
    assert server.log.count("remove sequence_batching") == 1
    assert server.stub("edited") == stub and server.status("edited").source == "second"

    (folder / "2" / "model.json").write_text(json.dumps({"model": "third"}))
    wait_until(lambda: server.status("edited").source == "third", "the new version", 180)
    wait_until(lambda: not is_alive(stub), "the old version to go")
    shutil.rmtree(folder)
    wait_until(lambda: listed(server) == {"steady"}, "the listing")


def test_other_backends_and_ensembles_are_followed_too(server):
    def says():
        url = f"{server.http}/v2/models/chain/generate"
        reply = httpx.post(url, json={"text_input": "?"}, trust_env=False, verify=False)
        return reply.json().get("text_output")

    parrot = Model(None, None, PARROT, f'backend: "python" {TENSORS}', {"word.txt": "one"})
    repository(server.repository, chain=Model(None, None, None, ENSEMBLE), parrot=parrot)
    wait_until(lambda: says() == "one", "the ensemble", 180)
    dataclasses.replace(parrot, model_py="import nothing_").write(server.repository / "parrot")
    wait_for_line(server, "parrot serves as before: ModuleNotFoundError")
    (server.repository / "chain" / "config.pbtxt").write_text(ENSEMBLE.replace("parrot", "carrot"))
    wait_for_line(server, "chain serves as before: the repository lacks its step 'carrot'")
    assert says() == "one"
    dataclasses.replace(parrot, files={"word.txt": "two"}).write(server.repository / "parrot")
    wait_until(lambda: says() == "two", "the change", 180)
    for name in ("chain", "parrot"):
        shutil.rmtree(server.repository / name)
    wait_until(lambda: says() is None, "the removal")


def test_bad_models_do_not_keep_the_others_from_coming_back(server):
    blocker = add(server, "unlucky", scripted()).joinpath("1", "refuse_build")
    blocker.touch()
    scripted(max_modle_len=5).write(server.repository / "typo")
    wait_for_line(server, "typo did not load: model.json: unknown key 'max_modle_len'")
    status, lines = check(server)
    assert status == 0 and "typo: not loaded (model.json: unknown key 'max_modle_len')" in lines

    server.kill_triton()
    wait_for_line(server, "Triton is serving again")
    assert generate(server.http, "Hi", "steady") == answer("Hi")
    assert get(f"{server.http}/v2/health/ready").status_code == 200
    assert get(f"{server.http}/v2/models/unlucky/ready").status_code != 200
    status, lines = check(server)
    assert status == 1 and "unlucky: not loaded (RuntimeError: the script refuses" in lines

    blocker.unlink()
    add(server, "typo", scripted())
    wait_until(lambda: check(server)[0] == 0, "every model to serve", 180)
    assert server.log.count("max_modle_len") == server.log.count("unlucky did not load") == 1
    assert len(server.restarts()) == 1


def test_the_first_start_does_not_wait_for_the_others_to_tell_of_a_bad_model(tmp_path):
    slow = dataclasses.replace(scripted(), files={"hang_build": "downloading"})
    models = repository(tmp_path, **dict.fromkeys("abcd", slow), typo=scripted(max_modle_len=5))
    assert "typo did not load: model.json: unknown key" in refusal(f"--model-repository={models}")
