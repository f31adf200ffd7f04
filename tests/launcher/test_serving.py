"""What a started server offers, and to whom."""

import os
import shlex
import signal
import sys
from pathlib import Path

import grpc
import httpx
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.launcher.launch import Launched, generate, refusal, repository, run
from tests.support.models import Model, scripted
from tests.support.plain import CHANNEL_OPTIONS
from tests.support.processes import arguments, role
from tests.support.runtime import runtime_python
from tests.support.scripted_engine import MODEL_PY, answer
from tests.support.waiting import wait_until

ADMIN_ROUTES = ["repository/index", "logging", "trace/setting", "systemsharedmemory/unregister"]


def post(places, route, **options):
    return httpx.post(f"http://{places['http']}/v2/{route}", trust_env=False, **options)


def listeners(server):
    sockets = [each for process in server.processes() for each in process.net_connections("tcp")]
    return {
        (each.laddr.ip.removeprefix("::ffff:"), each.laddr.port)
        for each in sockets
        if each.status == "LISTEN"
    }


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return repository(tmp_path_factory.mktemp("my models; $HOME"), vllm_model=scripted())


@pytest.fixture(scope="module")
def server(models):
    with Launched(f"--model-repository={models}") as server:
        server.ready()
        yield server


def test_it_serves_on_loopback_and_says_so_briefly(server):
    places = server.ready()
    assert generate(f"http://{places['http']}", "Hello") == answer("Hello")
    assert places.pop("models") == "vllm_model"
    assert {f"{host}:{port}" for host, port in listeners(server)} == set(places.values())
    assert {host for host, _ in listeners(server)} == {"127.0.0.1"}
    assert len(server.stdout.splitlines()) == 1
    assert len(server.stderr.splitlines()) < 10
    assert "security fixes" not in server.stderr


def test_nothing_is_written_in_the_repository(server, models):
    files = {file.name for file in (models / "vllm_model").rglob("*")}
    assert files == {"config.pbtxt", "1", "model.py", "model.json"}


def test_administration_is_closed(server):
    places = server.ready()
    for route in ADMIN_ROUTES:
        assert "restricted" in post(places, route).text
    with grpc.insecure_channel(places["grpc"], CHANNEL_OPTIONS) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        with pytest.raises(grpc.RpcError, match="restricted"):
            stub.LogSettings(service_pb2.LogSettingsRequest())


def test_check_reports_each_model(server):
    url = server.ready()["grpc"]
    healthy = run("--check", "--grpc-port", url.rpartition(":")[2])
    assert (healthy.returncode, healthy.stdout) == (0, "vllm_model: serving\n")
    absent = run("--check", f"--url={url}", "--model=other")
    assert (absent.returncode, absent.stdout) == (1, "other: not loaded\n")


def test_a_second_server_with_administration_open(server, models):
    flags = ["--allow-admin", "--metrics-port=off", "--verbose"]
    extra = ["--model-control-mode=explicit", "--grpc-restricted-protocol=inference:key=secret"]
    with Launched(f"--model-repository={models}", *flags, "--", *extra) as second:
        places = second.ready()
        assert "metrics" not in places
        assert len(listeners(second)) == 2
        assert "Started GRPCInferenceService" in second.stderr
        check = ["--check", "--grpc-port", places["grpc"].rpartition(":")[2]]
        assert (run(*check).returncode, run(*check, "--live").returncode) == (1, 0)
        assert post(places, "repository/models/vllm_model/load", timeout=120).status_code == 200
        assert run(*check).returncode == 0
        assert run(*check, "--metadata=triton-grpc-protocol-key=wrong").returncode == 1
        assert run(*check, "--metadata=triton-grpc-protocol-key=secret").returncode == 0
        assert post(places, "repository/models/vllm_model/unload").status_code == 200
        wait_until(lambda: "stub" not in map(role, second.processes()), "the unload")
        assert run(*check, "--live").returncode == 0
        assert "restarting" not in second.stderr
    assert generate(f"http://{server.ready()['http']}", "Hello") == answer("Hello")


def test_setup_prints_the_python_of_a_named_runtime(tmp_path):
    python = runtime_python()
    env = {"TRITON_VLLM_RUNTIME": Path(python).parents[1], "TRITON_VLLM_CACHE": tmp_path}
    assert run("--setup", env=env).stdout == f"{python}\n"
    assert [each.name for each in tmp_path.iterdir()] == ["kernels"]  # and no runtime
    assert list(tmp_path.glob("kernels/*/attention.*"))
    assert "has no vLLM" in refusal("--setup", f"--runtime={sys.executable}", env=env)


def test_an_installed_triton_keeps_its_other_backends_but_not_its_vllm(tmp_path):
    """The layout of NVIDIA's image, filled with the runtime's Triton."""
    runtime, image = Path(runtime_python()).parents[1], tmp_path / "tritonserver"
    for name, code in {"other": MODEL_PY, "vllm": "raise ImportError('the image')"}.items():
        (image / "backends" / name).mkdir(parents=True)
        (image / "backends" / name / "model.py").write_text(code)
    (image / "backends" / "python").symlink_to(runtime / "libexec" / "triton-backends" / "python")
    (image / "bin").mkdir()
    wrapper = shlex.quote(str(runtime / "bin" / "tritonserver"))
    (image / "bin" / "tritonserver").write_text(f'#!/bin/sh\nexec {wrapper} "$@"\n')
    (image / "bin" / "tritonserver").chmod(0o755)
    config = 'backend: "{}"\ninstance_group [{{ count: 1, kind: KIND_MODEL }}]'
    models = repository(
        tmp_path / "models",
        theirs=Model({"model": "scripted"}, model_py=None, config=config.format("other")),
        old=Model({"model": "a", "max_n": "many"}, model_py=None, config=config.format("vllm")),
    )
    env = {
        "PATH": os.pathsep.join([f"{image}/bin", f"{runtime}/bin", os.environ["PATH"]]),
        "TRITON_VLLM_CACHE": str(tmp_path / "cache"),
        "TRITON_VLLM_RUNTIME": "",
    }
    with Launched(f"--model-repository={models}", "--", "--exit-on-error=false", env=env) as server:
        places = server.ready()
        assert generate(f"http://{places['http']}", "Hi", "theirs") == answer("Hi")
        assert "old did not load" in server.stderr
        assert "max_n must be" in server.stderr
        assert run("--check", f"--url={places['grpc']}").returncode == 1
    assert not (tmp_path / "cache").exists()


def test_the_gateway_gets_its_flags_and_is_kept_running(models):
    flags = [
        "--gateway-port=0",
        "--gateway-host=127.0.0.2",
        "--gateway-args=--alias gpt=vllm_model",
    ]
    with Launched(f"--model-repository={models}", *flags) as server:
        url = f"http://{server.ready()['gateway']}/generate"
        page = url.removesuffix("generate")
        wait_until(lambda: f"chat with the models at {page}\n" in server.stderr, "its address")
        assert url.startswith("http://127.0.0.2:")
        body = {"model": "gpt", "prompt": "Hi", "max_tokens": 3}
        assert httpx.post(url, json=body, trust_env=False).json() == {"text": answer("Hi", 3)}
        [gateway] = [p for p in server.processes() if "triton_vllm_gateway" in arguments(p)]
        others = set(server.processes()) - {gateway}
        gateway.send_signal(signal.SIGKILL)
        wait_until(lambda: "the gateway is serving again" in server.stderr, "the new gateway")
        assert httpx.post(url, json=body, trust_env=False).json() == {"text": answer("Hi", 3)}
        assert all(map(psutil.Process.is_running, others))
    assert server.process.returncode == 0


def test_a_wrong_gateway_flag_stops_the_start(models):
    flags = ["--gateway-port=0", "--gateway-args=--no-such-flag"]
    assert "--no-such-flag" in refusal(f"--model-repository={models}", *flags)
