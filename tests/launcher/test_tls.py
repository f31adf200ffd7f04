"""TLS and mutual TLS, with real certificates."""

import httpx
import trustme

from tests.launcher.launch import Launched, repository, run
from tests.support.models import scripted
from tests.support.scripted_engine import answer


def authority(folder, name):
    made = trustme.CA()
    made.cert_pem.write_to_path(folder / f"{name}.crt")
    return made


def identity(folder, issuer, name, **options):
    """The flags that present a new certificate for `name`."""
    issued = issuer.issue_cert(name, **options)
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    cert.write_bytes(b"".join(blob.bytes() for blob in issued.cert_chain_pems))
    issued.private_key_pem.write_to_path(key)
    return [f"--tls-cert={cert}", f"--tls-key={key}"]


def check(url, *flags):
    return run("--check", f"--url={url}", *flags).returncode


def test_tls_keeps_the_plain_http_port_on_loopback(tmp_path):
    flags = identity(tmp_path, authority(tmp_path, "ca").create_child_ca(), "*.example.test")
    models = repository(tmp_path / "models", vllm_model=scripted())
    with Launched(f"--model-repository={models}", "--host=127.0.0.2", *flags) as server:
        places = server.ready()
        assert places["http"].startswith("127.0.0.1:")
        assert places["grpc"].startswith("127.0.0.2:")
        url = places["grpc"]
        trust = f"--tls-ca={tmp_path}/ca.crt"
        assert check(url, trust, "--tls-server-name=llm.example.test") == 0
        assert check(url, trust, "--tls-server-name=llm.other.test") == 1
        assert check(url, "--metadata=plain=text") == 1


def test_mutual_tls_admits_its_clients_the_probe_and_the_gateway(tmp_path):
    servers, clients = authority(tmp_path, "servers"), authority(tmp_path, "clients")
    flags = [*identity(tmp_path, servers, "127.0.0.1"), f"--tls-client-ca={tmp_path}/clients.crt"]
    flags += ["--http-port=off", "--gateway-port=0"]
    models = repository(tmp_path / "models", vllm_model=scripted())
    with Launched(f"--model-repository={models}", *flags) as server:
        places = server.ready()
        assert "http" not in places
        url, trust = places["grpc"], f"--tls-ca={tmp_path}/servers.crt"
        assert check(url, trust, *identity(tmp_path, clients, "friend")) == 0
        assert check(url, trust, *identity(tmp_path, servers, "stranger")) == 1
        assert check(url, trust) == 1
        assert check(url) == 0  # the server's own user borrows the launcher's certificate
        body = {"prompt": "Hi", "max_tokens": 3}
        reply = httpx.post(f"http://{places['gateway']}/generate", json=body, trust_env=False)
        assert reply.json() == {"text": answer("Hi", 3)}
