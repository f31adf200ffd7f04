"""Mutual TLS with real certificates, and metadata that real Triton checks."""

import socket

import pytest
import trustme

from tests.support.scripted_engine import answer
from tests.support.server import Server, scripted
from triton_vllm_client import TLS, Client, PermissionDeniedError, Retry, UnavailableError

NAME = "llm.test"
KEY = {"Triton-Grpc-Protocol-Team": "open sesame"}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pems")
    ours, theirs = trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(folder / "ca")
    theirs.cert_pem.write_to_path(folder / "other_ca")
    issued = {
        "server": ours.issue_cert(NAME, "localhost"),
        "client": ours.issue_cert("client.test"),
        "stranger": theirs.issue_cert("client.test"),
    }
    for owner, identity in issued.items():
        identity.cert_chain_pems[0].write_to_path(folder / f"{owner}.crt")
        identity.private_key_pem.write_to_path(folder / f"{owner}.key")
    return folder


@pytest.fixture(scope="module")
def server(pems):
    flags = [
        *("--tls-cert", pems / "server.crt", "--tls-key", pems / "server.key"),
        *("--tls-client-ca", pems / "ca"),
        *("--", "--grpc-restricted-protocol=statistics:team=open sesame"),
    ]
    with Server({"vllm_model": scripted()}, flags=flags) as running:
        yield running


def tls(pems, ca="ca", identity="client", server_name=NAME):
    files = identity and (pems / f"{identity}.crt", pems / f"{identity}.key")
    return TLS(pems / ca, *(files or ()), server_name=server_name)


async def test_mutual_tls(server, pems):
    async with Client(server.grpc, tls=tls(pems)) as client:
        assert (await client.generate("prompt")).text == answer("prompt")


@pytest.mark.parametrize("host", [NAME, "localhost"])
async def test_the_certificate_is_checked_against_the_dns_name(server, pems, monkeypatch, host):
    record = (socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", server.grpc_port))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [record])
    async with Client(f"{host}:{server.grpc_port}", tls=tls(pems, server_name=None)) as client:
        assert (await client.generate("prompt")).text == answer("prompt")


@pytest.mark.parametrize(
    "fault",
    [
        {"ca": "other_ca"},
        {"identity": None},
        {"identity": "stranger"},
        {"server_name": "other.test"},
        {"server_name": None},
        None,
    ],
)
async def test_a_failed_handshake_points_to_tls(server, pems, fault):
    async with Client(server.grpc, tls=fault and tls(pems, **fault), retry=Retry(0)) as client:
        with pytest.raises(UnavailableError, match=r"cannot reach .*TLS"):
            await client.generate("prompt")


async def test_metadata_reaches_the_server(server, pems):
    async with Client(server.grpc, tls=tls(pems), metadata=KEY) as client:
        assert await client.models() == ["vllm_model"]
    async with Client(server.grpc, tls=tls(pems)) as client:
        with pytest.raises(PermissionDeniedError):
            await client.models()
