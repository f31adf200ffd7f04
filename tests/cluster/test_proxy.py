"""Mutual TLS and a token, through real HAProxy running deploy/haproxy.cfg unchanged."""

import hashlib
import os
import socket
from dataclasses import replace

import httpx
import pytest
import trustme

from tests.deploy.tools import run, running, tool
from tests.gateway.process import Gateway
from tests.support.endpoints import free_port
from tests.support.runtime import ROOT, command
from tests.support.server import Server, tiny
from tests.support.waiting import wait_until
from triton_vllm_client import TLS, Client, PermissionDeniedError, Retry, TritonVLLMError

pytestmark = pytest.mark.extended

TOKEN = "a-token-for-the-tests"
BEARER = {"authorization": f"Bearer {TOKEN}"}
PROMPT, GREEDY = "one, two, three,", {"temperature": 0, "max_tokens": 32}
NO_RETRY = Retry(max_wait=0)


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    """One authority for the proxy and the server, one for callers, and one that nobody trusts."""
    folder = tmp_path_factory.mktemp("tls")
    inner, callers = trustme.CA(), trustme.CA()
    inner.cert_pem.write_to_path(folder / "server-ca.pem")
    callers.cert_pem.write_to_path(folder / "callers-ca.pem")
    issuers = {"server": inner, "proxy": inner, "caller": callers, "stranger": trustme.CA()}
    for name, issuer in issuers.items():
        issued = issuer.issue_cert(f"{name}.test")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
        issued.private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
    return folder


@pytest.fixture(scope="module")
def server(pems):
    flags = [f"--tls-cert={pems}/server.crt", f"--tls-key={pems}/server.key"]
    flags += [f"--tls-client-ca={pems}/server-ca.pem"]
    with Server({"vllm_model": tiny()}, flags=flags) as started:
        yield started


@pytest.fixture(scope="module")
def proxy(server, pems):
    (pems / "tokens").write_text(hashlib.sha256(TOKEN.encode()).hexdigest() + "\n")
    port = free_port()
    variables = {
        "PROXY_LISTEN": f"127.0.0.1:{port}",
        "PROXY_TLS": str(pems),
        "PROXY_TOKENS": str(pems / "tokens"),
        "PROXY_SERVER": server.grpc,
        "PROXY_SERVER_NAME": "server.test",
    }

    def is_listening():
        with socket.socket() as probe:
            return has_written("") and probe.connect_ex(("127.0.0.1", port)) == 0

    haproxy = [*tool("haproxy"), "-f", ROOT / "deploy" / "haproxy.cfg"]
    with running(*haproxy, env=os.environ | variables) as has_written:
        wait_until(is_listening, "HAProxy")
        yield variables["PROXY_LISTEN"]


@pytest.fixture
def tls(pems):
    return TLS(pems / "server-ca.pem", pems / "caller.crt", pems / "caller.key", "proxy.test")


@pytest.fixture
def expected(reference):
    return reference.text(PROMPT, GREEDY["max_tokens"], model="tiny")


def connection_flags(tls, token=TOKEN):
    flags = [f"--tls-ca={tls.ca_file}", f"--tls-server-name={tls.server_name}"]
    flags += [f"--tls-cert={tls.cert_file}", f"--tls-key={tls.key_file}"]
    return [*flags, f"--metadata=authorization=Bearer {token}"]


async def test_the_sdk(proxy, server, tls, expected):
    async with Client(proxy, tls=tls, metadata=BEARER) as client:
        assert (await client.generate(PROMPT, **GREEDY)).text == expected
        assert "".join([chunk.text async for chunk in client.stream(PROMPT, **GREEDY)]) == expected
        assert await client.models() == ["vllm_model"]

        # Far more than HAProxy's buffer and HTTP/2's first window, in both directions.
        long_text = "a1 " * 100_000
        assert (await client.tokenize(long_text)).text.endswith(long_text)
    server.assert_idle()


@pytest.mark.parametrize("metadata", [None, {"authorization": "Bearer another"}])
async def test_a_certificate_without_the_token_is_refused_and_not_retried(proxy, tls, metadata):
    async with Client(proxy, tls=tls, metadata=metadata, retry=Retry(max_wait=3600)) as client:
        with pytest.raises(PermissionDeniedError):
            await client.generate(PROMPT, **GREEDY)


@pytest.mark.parametrize("fault", ["no certificate", "a stranger's", "wrong name", "no proxy"])
async def test_the_token_alone_is_not_enough(proxy, server, tls, pems, fault):
    url, faulty = {
        "no certificate": (proxy, replace(tls, cert_file=None, key_file=None)),
        "a stranger's": (
            proxy,
            replace(tls, cert_file=pems / "stranger.crt", key_file=pems / "stranger.key"),
        ),
        "wrong name": (proxy, replace(tls, server_name="other.test")),
        "no proxy": (server.grpc, replace(tls, server_name="server.test")),
    }[fault]
    before = server.status().prompt_tokens
    async with Client(url, tls=faulty, metadata=BEARER, retry=NO_RETRY) as client:
        with pytest.raises(TritonVLLMError, match=r"UNAVAILABLE|PERMISSION_DENIED"):
            await client.generate(PROMPT, **GREEDY)
    assert server.status().prompt_tokens == before


def test_llm_client(proxy, tls, expected, tmp_path):
    (tmp_path / "prompts.txt").write_text(f"{PROMPT}\n" * 50)
    job = [command("llm-client"), f"--url={proxy}", "--temperature=0", "--max-tokens=32"]

    refused = run(*job, *connection_flags(tls, "another"), cwd=tmp_path, check=False)
    assert (
        refused.returncode == 1 and "refused the call" in refused.stderr and "401" in refused.stderr
    )

    run(*job, *connection_flags(tls), cwd=tmp_path)
    assert (tmp_path / "results.txt").read_text() == f"{PROMPT}{expected}\n\n=========\n\n" * 50


def test_the_gateway(proxy, tls, expected):
    request = {"model": "vllm_model", "prompt": PROMPT, **GREEDY}
    with Gateway(proxy, *connection_flags(tls)) as gateway:
        reply = httpx.post(f"{gateway.url}/v1/completions", json=request, timeout=120)
        assert reply.raise_for_status().json()["choices"][0]["text"] == expected

    with Gateway(proxy, *connection_flags(tls, "another")) as gateway:
        # The caller must not be told that its own key is wrong.
        assert httpx.post(
            f"{gateway.url}/v1/completions", json=request, timeout=120
        ).is_server_error
        assert httpx.get(f"{gateway.url}/health", timeout=120).status_code == 503
