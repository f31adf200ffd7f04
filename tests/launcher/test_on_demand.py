"""Real engines that sleep, wake and are killed, and the warm parent that they come from."""

import asyncio
import contextlib
import io
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from PIL import Image

from tests.launcher.launch import (
    repository,
    run,
    shared_memory_of,
    wait_until_gone,
)
from tests.support.endpoints import Endpoints
from tests.support.models import Model, embedder, tiny, vision
from tests.support.plain import PlainClient
from tests.support.processes import is_alive, role, send_signal, tree
from tests.support.runtime import ROOT, runtime_python
from tests.support.server import Server
from tests.support.waiting import wait_until
from tests.support.weights import MINILM
from triton_vllm_client import Client
from triton_vllm_server.config.server_folder import ServerFolder

PROMPT = "one, two, three, four,"
GREEDY = {"temperature": 0, "max_tokens": 16}


@pytest.fixture(scope="module")
def server():
    models = {"napper": tiny(on_demand=True), "awake": tiny()}
    with Server(models, flags=["--idle-timeout=3", "--max-memory=4"], verbose=False) as server:
        yield server


@pytest.fixture
def expected(reference):
    return reference.text(PROMPT, 16, model="tiny")


def ask(endpoints, model):
    async def by_plain_grpc():
        async with PlainClient(endpoints.grpc, model) as client:
            fields = {"sampling_parameters": GREEDY, "exclude_input_in_output": True}
            call = await client.ask(text_input=PROMPT, **fields)
            return call.error or call.text

    return asyncio.run(by_plain_grpc())


def wait_until_asleep(endpoints, model):
    def is_asleep():
        status = endpoints.status(model)
        return (status.state, status.memory_bytes) == ("sleeping", 0)

    wait_until(is_asleep, "the model to sleep")


def wait_for_a_new_engine(server, restarts):
    wait_until(lambda: server.status("awake").engine_restarts == restarts, "a new engine", 300)


def test_a_plain_client_wakes_a_model_that_probes_leave_asleep(server, expected):
    checked = run("--check", f"--url={server.grpc}", "--check-timeout=60")
    assert checked.returncode == 0
    assert re.fullmatch(r"awake: serving in 0\.\d\d GiB\nnapper: sleeping\n", checked.stdout)
    assert server.front_end("napper") is None

    earlier, files = len(server.log), set()
    for _ in range(2):
        assert ask(server, "napper") == expected
        processes = tree(server.front_end("napper"))
        with contextlib.suppress(OSError):  # on a busy machine, it may sleep already
            files |= shared_memory_of(processes)
        wait_until_asleep(server, "napper")
        wait_until_gone(processes, files - shared_memory_of([server.warm_parent()]))
    assert all("[triton-vllm]" in line for line in server.log[earlier:].splitlines()), server.log
    assert server.status("awake").state == "serving"


@pytest.mark.extended
def test_engines_outlive_the_warm_parent_and_a_new_one_forks_their_successors(server, expected):
    old, engine = server.warm_parent(), server.engine("awake")
    old.kill()
    assert ask(server, "awake") == expected
    wait_until(lambda: server.warm_parent() not in (None, old), "a new warm parent", 300)
    assert is_alive(engine) and server.status("awake").engine_restarts == 0

    server.front_end("awake").kill()
    wait_for_a_new_engine(server, 1)
    assert ask(server, "awake") == expected
    assert not is_alive(engine)
    assert server.front_end("awake").parent() == server.warm_parent()
    assert not server.restarts()


def test_a_wrong_key_or_task_is_found_before_any_weights_load(server):
    encoder = Model({"model": MINILM, "runner": "generate"})
    compiled = tiny(weight_bits=8, enforce_eager=False)
    repository(server.repository, typo=tiny(max_modle_len=5), encoder=encoder, compiled=compiled)
    for cause in (
        "typo did not load: .*'max_model_len'",
        "encoder did not load: .*generate",
        "compiled did not load: .*weight_bits cannot be compiled",
    ):
        wait_until(lambda cause=cause: re.search(cause, server.log), cause, 120)
        assert [role(each) for each in server.processes()].count("engine") == 1


def test_nothing_outlives_a_sigkill_of_triton(server):
    triton = server.triton()
    processes = [each for each in server.processes() if role(each) != "other"]
    files = {*shared_memory_of(processes), *Path(triton.environ()["TMPDIR"]).iterdir()}
    assert {"warm parent", "front end", "engine"} < set(map(role, processes))
    server.kill_triton()
    wait_until_gone(processes, files)


@pytest.mark.extended
def test_under_plain_tritonserver(tmp_path, expected):
    ports = Endpoints(["napper"])
    line = [Path(runtime_python()).with_name("tritonserver"), "--model-repository"]
    for part in ("server", "protocol"):  # model.py looks for a checkout above itself
        (tmp_path / part).symlink_to(ROOT / part)
    line.append(repository(tmp_path / "models", napper=tiny(idle_timeout=5)))
    regions = f"triton-vllm-test-{ports.grpc_port}_"  # a killed Triton leaves its own
    line.append(f"--backend-config=python,shm-region-prefix-name={regions}")
    for name, port in zip(("grpc", "http", "metrics"), ports.ports, strict=True):
        line += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]

    def family():
        """The warm parent is no descendant of Triton, but it stays in its session."""
        members = []
        for process in psutil.process_iter():
            with contextlib.suppress(ProcessLookupError):
                members += [process] * (os.getsid(process.pid) == triton.pid and is_alive(process))
        return members

    with subprocess.Popen(line, start_new_session=True) as triton:
        try:
            wait_until(lambda: triton.poll() is not None or ports.is_serving(), "Triton", 500)
            folder = ServerFolder.of(triton.pid).path
            for _ in range(2):
                wait_until_asleep(ports, "napper")
                assert not {"front end", "engine"} & set(map(role, family()))
                assert ask(ports, "napper") == expected
            assert folder.exists()
            triton.kill()
            wait_until_gone(family(), [folder])
        finally:
            send_signal(family(), signal.SIGKILL)
            for leaked in Path("/dev/shm").glob(f"{regions}*"):
                leaked.unlink()


@pytest.mark.extended
def test_engines_are_spawned_on_request(expected):
    with Server({"tiny": tiny()}, env={"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}) as server:
        assert ask(server, "tiny") == expected
        assert "each engine will import vLLM itself" in server.log
        assert server.warm_parent() is None


@pytest.mark.extended
async def test_a_vision_model_and_an_embedder_wake(reference):
    picture = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(picture, "PNG")
    question = [{"role": "user", "content": "What colour is this picture? Answer in one word."}]
    with Server({"vision": vision(), "embedder": embedder()}, flags=["--on-demand"]) as server:
        async with Client(server.grpc) as client:
            seen = await client.generate(
                question, model="vision", images=[picture.getvalue()], **GREEDY
            )
            embedding = await client.embed(PROMPT, model="embedder")
        for name in server.model_names:
            assert server.front_end(name).parent() == server.warm_parent()
    assert "red" in seen.text.lower()
    assert embedding.vector == pytest.approx(reference.embedding(PROMPT), abs=1e-4)
