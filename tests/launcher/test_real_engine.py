"""The ways to start real vLLM, each against transformers' answer."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from uv import find_uv_bin

from tests.launcher.launch import Launched, generate, shared_memory_of, wait_until_gone
from tests.support import weights
from tests.support.endpoints import Endpoints
from tests.support.processes import role, send_signal, tree
from tests.support.runtime import ROOT, runtime_python
from tests.support.waiting import wait_until

PROMPT = "one, two, three, four,"
GREEDY = {"temperature": 0, "max_tokens": 32}
SURE = GREEDY | {"max_tokens": 5}  # far from a tie, and so the same in any default precision


@pytest.mark.extended
def test_flags_then_a_quiet_rebuild_then_nothing_left_after_sigkill(reference, tmp_path):
    (tmp_path / "weights").symlink_to(weights.tiny_weights())
    (tmp_path / "adapter").symlink_to(weights.adapter("gamma"))
    flags = ["--model=weights", "--lora=mine=adapter", "--engine-arg=max-model-len=128"]
    with Launched(*flags, cwd=tmp_path) as server:
        http = f"http://{server.ready()['http']}"
        assert generate(http, PROMPT, **GREEDY) == reference.text(PROMPT, 32, model="tiny")
        adapted = reference.text(PROMPT, 32, model="tiny", lora="gamma")
        assert generate(http, PROMPT, lora_name="mine", **GREEDY) == adapted
        with pytest.raises(AssertionError, match="128"):
            generate(http, PROMPT * 100)
        send_signal([each for each in server.processes() if role(each) == "engine"], signal.SIGKILL)
        wait_until(lambda: "a new engine is serving" in server.stderr, "the rebuild", 500)
        rebuild = server.stderr[server.stderr.index("the engine failed") :].splitlines()
        assert len([line for line in rebuild if " ERROR " not in line]) < 6, rebuild
        processes = server.processes()
        memory = shared_memory_of(processes)
        server.process.kill()
        wait_until_gone(processes, memory)


def test_plain_tritonserver_serves_the_checkouts_repository(reference):
    ports = Endpoints(["vllm_model"])
    line = [
        Path(runtime_python()).with_name("tritonserver"),
        "--model-repository",
        "model_repository",
    ]
    for name, port in zip(("grpc", "http", "metrics"), ports.ports, strict=True):
        line += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
    with subprocess.Popen(line, cwd=ROOT) as triton:
        root = psutil.Process(triton.pid)
        try:
            wait_until(lambda: triton.poll() is not None or ports.is_serving(), "Triton", 500)
            assert generate(ports.http, PROMPT, **SURE) == reference.text(PROMPT, 5)
            processes = tree(root)
            triton.terminate()
            assert triton.wait(120) == 0
            wait_until_gone(processes)
        finally:
            send_signal(tree(root), signal.SIGKILL)


@pytest.mark.extended
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_with_pip_outside_the_checkout(source, reference, tmp_path):
    """The git URL installs the last commit, not the working tree."""
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        build = [find_uv_bin(), "build", "--quiet", "--wheel", f"--out-dir={tmp_path}", ROOT]
        subprocess.run(build, check=True)
        [requirement] = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    programs = tmp_path / "venv" / "bin"
    subprocess.run([programs / "pip", "install", "--quiet", requirement], check=True)
    (tmp_path / "prompts.txt").write_text(f"{PROMPT}\n")
    job = [programs / "llm-client", "--local", "--input-prompts", "prompts.txt"]
    job += ["--temperature=0", "--max-tokens=5"]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(job, cwd=tmp_path, env=env, check=True)
    expected = f"{PROMPT}{reference.text(PROMPT, 5)}\n\n=========\n\n"
    assert (tmp_path / "results.txt").read_text() == expected
