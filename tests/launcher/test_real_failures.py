"""Real engines that are killed, replaced by other weights, or cannot load."""

import json
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from tests.gateway.process import Gateway, split_events
from tests.support import weights
from tests.support.models import Model, tiny
from tests.support.runtime import command
from tests.support.server import Server
from tests.support.waiting import wait_until

GREEDY = {"prompt": "a", "max_tokens": 8, "temperature": 0}
LONG = {"prompt": ["a"], "n": 64, "seed": 1, "max_tokens": 1500, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    for name in ("awake", "sleepy", "torn"):
        shutil.copytree(weights.tiny_weights(), folder / name)
    shutil.copytree(weights.adapter("gamma"), folder / "adapter")
    (file := folder / "torn" / "model.safetensors").write_bytes(file.read_bytes()[:-1000])
    return folder


@pytest.fixture(scope="module")
def server(folder):
    served = {
        "awake": tiny({"sql": folder / "adapter"}, model=folder / "awake"),
        "sleepy": tiny(model=folder / "sleepy", idle_timeout=1),
        "torn": tiny(model=folder / "torn", on_demand=True),
    }
    with Server(served, env={"OMP_NUM_THREADS": "1"}) as running:
        yield running


@pytest.fixture(scope="module")
def gateway(server, folder):
    with Gateway(server.grpc, "--database", folder / "gateway.db") as running:
        yield running


def replace(file, source):
    shutil.copyfile(source / file.name, draft := file.with_name(".draft"))
    draft.replace(file)


def run_client(server, folder, *flags):
    (folder / "prompts.txt").write_text("a\nb\n")
    line = [command("llm-client"), "-u", server.grpc, "-m", "awake", "--resume", *flags]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True)


def test_new_requests_wait_for_a_recovery(server, gateway):
    expected = gateway.json("/generate", model="awake", **GREEDY)["text"]
    server.kill_engine("awake")
    wait_until(lambda: server.status("awake").state == "recovering")
    tensors = {
        "text_input": "a",
        "exclude_input_in_output": True,
        "max_tokens": 8,
        "temperature": 0,
    }
    ways = [
        lambda: gateway.json("/generate", model="awake", **GREEDY)["text"],
        lambda: gateway.post("/generate", model="awake", stream=True, **GREEDY).text,
        lambda: (
            httpx.post(f"{server.http}/v2/models/awake/generate", json=tensors, timeout=120)
            .json()
            .get("text_output")
        ),
    ]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda way: way(), ways)) == [expected] * 3


@pytest.mark.parametrize("changed", ["adapter", "weights"])
def test_no_answer_or_job_is_spliced_from_other_weights(server, gateway, folder, tmp_path, changed):
    flags = ["-l", "sql"] * (changed == "adapter")
    assert run_client(server, tmp_path, "--limit=1", *flags).returncode == 0
    saved = (tmp_path / "results.txt").read_bytes()
    with gateway.stream("/v1/completions", model="sql" if flags else "awake", **LONG) as pieces:
        received = next(pieces)
        server.kill_engine("awake", signal.SIGSTOP)
        if flags:
            replace(folder / "adapter" / "adapter_model.safetensors", weights.adapter("delta"))
        else:
            replace(folder / "awake" / "model.safetensors", weights.tiny_weights(seed=1))
        server.kill_engine("awake")
        received += b"".join(pieces)
    last = split_events(received)[-1]
    assert last != "[DONE]" and last["error"]["code"] == "engine_stopped"
    assert "other weights" in last["error"]["message"]

    resumed = run_client(server, tmp_path, *flags)
    assert (resumed.returncode, "other weights" in resumed.stderr) == (1, True)
    assert (tmp_path / "results.txt").read_bytes() == saved


def test_wakes_leave_nothing_in_the_temporary_folder(server, gateway):
    temporary = Path(psutil.Process(server.triton().pid).environ()["TMPDIR"])
    counts = []
    for _ in range(3):
        gateway.json("/generate", model="sleepy", **GREEDY)
        wait_until(
            lambda: not server.front_end("sleepy") and not server.status("sleepy").memory_bytes
        )
        counts.append(sorted(each.name for each in temporary.iterdir()))
    assert counts[0] == counts[2]


def test_a_torn_checkpoint_fails_by_its_own_cause_until_it_is_mended(server, gateway, folder):
    def check():
        line = [command("llm-server"), "--check", "--url", server.grpc]
        return subprocess.run(line, capture_output=True, text=True)

    cause = "model.safetensors is damaged or half written"
    assert cause in gateway.http.get("/stats").json()["models"]["torn"]["detail"]  # nobody asked
    line = {"custom_id": "0", "url": "/generate", "body": {"model": "torn", **GREEDY}}
    with gateway.openai() as client:
        file = client.files.create(file=json.dumps(line).encode(), purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint="/generate", completion_window="24h"
        )
        errors = wait_until(lambda: client.batches.retrieve(batch.id).error_file_id, timeout=90)
        assert cause in client.files.content(errors).text
    assert cause in gateway.post("/generate", model="torn", **GREEDY).text
    assert gateway.http.get("/health").status_code == 503
    assert (checked := check()).returncode == 1
    assert f"torn: failed (the model cannot load: {cause}" in checked.stdout

    replace(folder / "torn" / "model.safetensors", weights.tiny_weights())
    wait_until(lambda: gateway.http.get("/health").status_code == 200, timeout=120)
    assert gateway.json("/generate", model="torn", **GREEDY)["text"]


def test_a_folder_with_only_model_json_serves(server, gateway):
    bare = Model(tiny().settings, model_py=None, config=None)
    bare.write(server.repository / "versioned")
    (server.repository / "flat").mkdir()
    shutil.copy(server.version_folder("versioned") / "model.json", server.repository / "flat")
    for name in ("versioned", "flat"):
        wait_until(
            lambda name=name: gateway.post("/generate", model=name, **GREEDY).status_code == 200,
            name,
        )
