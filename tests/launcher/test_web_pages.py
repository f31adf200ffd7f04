"""What a page in a browser, or another machine, can reach by default."""

import os
import shutil
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.endpoints import free_port
from tests.support.runtime import ROOT, command, runtime_python
from tests.support.server import Model, Server, StartError, scripted
from tests.support.waiting import wait_until
from triton_vllm_server.launcher.runtime import embedded
from triton_vllm_server.launcher.runtime.interpreter import describe

BODY = {"text_input": "Hi", "max_tokens": 2}


def generate(url, **headers):
    return httpx.post(
        f"{url}/v2/models/vllm_model/generate", json=BODY, headers=headers, trust_env=False
    )


@pytest.fixture(scope="module")
def server():
    with Server({"vllm_model": scripted(), "doomed": scripted()}) as running:
        yield running


def test_tritons_http_port_refuses_other_sites(server):
    for site in ("https://other.example", "null"):
        assert generate(server.http, origin=site).status_code == 403
    assert generate(server.http, origin="http://localhost:3000").status_code == 200
    with httpx.Client(base_url=server.http, trust_env=False) as one_connection:
        path = "/v2/models/vllm_model/config"
        assert one_connection.get(path).status_code == 200
        refused = one_connection.get(path, headers={"host": "other.example"})
        assert (refused.status_code, "--allowed-host" in refused.text) == (403, True)
    large = BODY | {"text_input": "a" * 3_000_000}
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c"}
    url = f"{server.http}/v2/models/vllm_model/generate"
    assert len(httpx.post(url, json=large, headers=offer, trust_env=False).text) > 3_000_000


def test_a_model_that_was_removed_is_not_found(server, tmp_path):
    shutil.rmtree(server.repository / "doomed")
    wait_until(lambda: "successfully unloaded 'doomed'" in server.log)
    line = [command("llm-client"), "-u", server.grpc, "-m", "doomed", "--prompt", "a"]
    said = subprocess.run(line, capture_output=True, text=True).stderr
    assert "has no model 'doomed'; its models are: vllm_model" in said and "Start a" not in said


def test_a_python_backend_without_its_code_is_named():
    with (
        pytest.raises(StartError, match=r'needs a model\.py; write backend: "vllm"'),
        Server({"vllm_model": Model({"model": "a"}, model_py=None)}),
    ):
        pass


def test_the_runtimes_own_tritonserver_is_private_and_closed(tmp_path):
    scripted().write(tmp_path / "models" / "vllm_model")
    code = tmp_path / "code"
    code.mkdir()
    for package in ("server", "protocol"):
        (code / f"triton_vllm_{package}").symlink_to(ROOT / package / f"triton_vllm_{package}")
    ports = {name: free_port() for name in ("grpc", "http", "metrics")}
    line = [
        Path(runtime_python()).with_name("tritonserver"),
        "--model-repository",
        tmp_path / "models",
    ]
    line += [f"--{name}-port={port}" for name, port in ports.items()]
    (temporary := tmp_path / ("too long for a socket".replace(" ", "-") * 4)).mkdir()
    environment = os.environ | {"TRITON_VLLM_BACKEND_PATH": str(code), "TMPDIR": str(temporary)}
    triton = psutil.Popen(line, env=environment, stderr=subprocess.DEVNULL)
    try:

        def listening():
            found = [each.laddr for each in triton.net_connections() if each.status == "LISTEN"]
            return len(found) == 3 and {each.ip.removeprefix("::ffff:") for each in found}

        assert wait_until(listening) == {"127.0.0.1"}
        url = f"http://127.0.0.1:{ports['http']}"
        assert generate(url).status_code == 200
        assert httpx.post(f"{url}/v2/repository/index", trust_env=False).status_code == 403
    finally:
        triton.terminate()
        triton.wait(60)


def test_an_upgrade_closes_it_while_an_older_server_runs(tmp_path):
    python = describe(Path(runtime_python()))
    embedded.prepare(python, tmp_path)
    (tmp_path / embedded.WRAPPER).write_text("#!/bin/sh\n# an older release's\n")
    stub = tmp_path / embedded.BACKENDS / "python" / "triton_python_backend_stub"
    with subprocess.Popen(["cat"], executable=shutil.copy("/bin/cat", stub), stdin=subprocess.PIPE):
        embedded.prepare(python, tmp_path)
    assert "--grpc-address=127.0.0.1" in (tmp_path / embedded.WRAPPER).read_text()
