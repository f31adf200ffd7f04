"""The real command: what only a process, uvicorn or a server can show."""

import socket
import ssl
import subprocess
import sys

import httpx
import psutil
import pytest
import trustme

from tests.gateway.controller import fake_controller
from tests.gateway.process import Gateway
from tests.support.runtime import command
from tests.support.scripted_engine import answer
from tests.support.waiting import wait_until

SITE = "https://app.example"
KEY = {"Authorization": "Bearer from-file"}
BODY = {"prompt": "a", "max_tokens": 2}


@pytest.fixture(scope="module")
def guarded(scripted_server, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text("from-file\n")
    with Gateway(scripted_server.grpc, "--api-key-file", keys, "--access-log") as running:
        yield running


def test_the_access_log_has_requests_and_no_key(guarded):
    assert guarded.http.post("/generate", json=BODY, headers=KEY).status_code == 200
    assert ("POST /generate" in guarded.log, "from-file" in guarded.log) == (True, False)


def test_endless_headers_are_cut_off(guarded):
    address = guarded.http.base_url
    with socket.create_connection((address.host, address.port), timeout=60) as caller:
        caller.sendall(b"POST /generate HTTP/1.1\r\nX-Filler: ")
        with pytest.raises(ConnectionError):
            caller.sendall(b"x" * (64 << 20))
    assert guarded.http.get("/health", headers={"X-Filler": "x" * 60_000}).status_code == 200


def test_an_offer_of_http2_does_not_cost_the_body(guarded):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    assert guarded.http.post("/generate", json=BODY, headers=KEY | offer).status_code == 200


@pytest.mark.extended
def test_every_example_of_the_api_page_works(gateway):
    paths = gateway.http.get("/openapi.json").json()["paths"]
    del paths["/v1/batches"]  # its example needs an uploaded file's id
    for path, methods in paths.items():
        if body := methods.get("post", {}).get("requestBody"):
            reply = gateway.post(path, **body["content"]["application/json"]["example"])
            assert reply.status_code == 200, reply.text
            assert reply.text.count('"error_code":') == reply.text.count('"error_code":0')


def test_https_and_no_cors_by_default(scripted_server, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    flags = ("--https-cert", tmp_path / "cert.pem", "--https-key", tmp_path / "key.pem")

    with Gateway(scripted_server.grpc, *flags, verify=trusting) as gateway:
        reply = gateway.http.post("/generate", json=BODY, headers={"Origin": SITE})
        assert reply.json() == {"text": answer("a", 2)}
        assert "access-control-allow-origin" not in reply.headers
        with pytest.raises(httpx.TransportError):
            gateway.http.get(gateway.url.replace("https", "http") + "/health")


@pytest.mark.parametrize(
    ("flags", "status", "complaint"),
    [
        ("--port {busy}", 1, "cannot listen"),
        ("--port 0 --https-cert missing.pem", 1, "missing.pem"),
        ("--port 0 --tls-ca missing.pem", 1, "missing.pem"),
        ("--port 0 --url http://", 2, "without a scheme"),
    ],
)
def test_a_failed_start_is_one_line(flags, status, complaint):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        line = [command("llm-gateway"), *flags.format(busy=busy.getsockname()[1]).split()]
        result = subprocess.run(line, capture_output=True, text=True, timeout=120)
    (message,) = result.stderr.splitlines()
    assert (result.returncode, complaint in message) == (status, True)


def test_help_does_not_wait_for_grpc():
    line = [sys.executable, "-X", "importtime", "-m", "triton_vllm_gateway", "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "--controller-address" in result.stdout
    assert "grpc" not in result.stderr


def test_it_registers_under_its_own_address_unless_told_not_to(scripted_server):
    with fake_controller() as controller:
        line = (scripted_server.grpc, "--controller-address", controller.url)
        with Gateway(*line, "--no-register"), Gateway(*line) as gateway:
            wait_until(lambda: controller.posts, "a registration")
    assert {body["worker_name"] for _, body in controller.posts} == {gateway.url}


def test_workers_share_a_port_their_usage_and_their_metrics_and_are_replaced(
    scripted_server, tmp_path
):
    flags = ("--workers", 2, "--database", tmp_path / "gateway.db")
    with Gateway(scripted_server.grpc, *flags) as gateway:
        parent = psutil.Process(gateway.process.pid)

        def answer_with_only(worker, others):
            for other in others:
                other.suspend()
            reply = httpx.post(f"{gateway.url}/generate", json=BODY, trust_env=False, timeout=60)
            assert reply.json() == {"text": answer("a", 2)} and worker.is_running()
            for other in others:
                other.resume()

        first, second = wait_until(
            lambda: len(parent.children()) == 2 and parent.children(), "both"
        )
        answer_with_only(first, [second])
        answer_with_only(second, [first])
        counted = 'requests_total{method="POST",route="/generate",status="200"} 2.0'
        wait_until(lambda: counted in gateway.http.get("/metrics").text, "one count for both")
        wait_until(
            lambda: "vllm_model,2," in gateway.http.get("/usage?format=csv").text,
            "the usage of both",
        )
        first.kill()
        (third,) = wait_until(lambda: set(parent.children()) - {first, second}, "a new worker")
        answer_with_only(third, [second])
    assert not (second.is_running() or third.is_running())
