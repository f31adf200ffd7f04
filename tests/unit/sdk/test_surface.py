"""What users may rely on, and what can be checked without a server."""

import argparse
import inspect
import subprocess
import sys

import pytest
import trustme

import triton_vllm_client as sdk
from triton_vllm_client.connection_flags import add_connection_flags, connection_options


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_public_names_are_frozen():
    assert set(sdk.__all__) == {
        *("Client", "Caller", "Retry", "TLS", "Stream", "HttpReply", "Prompt", "Message"),
        *("Completion", "Choice", "Chunk", "Usage", "Logprob", "SyncClient"),
        *("Embedding", "Tokenized", "ModelStatus", "Reason", "RetryReport"),
        *("ToolCall", "Ranking", "ScoredDocument", "Classification", "Transcript", "Segment"),
        *("TritonVLLMError", "InvalidArgumentError", "NotFoundError", "FailedPreconditionError"),
        *("PermissionDeniedError", "ResourceExhaustedError", "UnavailableError"),
        *("DeadlineExceededError", "RequestCancelledError", "InternalError"),
    }
    assert public(sdk) - {"batch", "connection_flags"} == set(sdk.__all__)
    assert public(sdk.Client) == {
        *("generate", "stream", "map", "embed", "tokenize", "relay"),
        *("reply", "call", "control"),  # for the gateway
        *("rerank", "classify", "transcribe", "infer", "metadata"),
        *("status", "replicas", "is_healthy", "models", "aclose"),
    }
    assert public(sdk.SyncClient) ^ public(sdk.Client) == {
        "close",
        "aclose",
        "reply",
        "call",
        "control",
    }
    assert public(sdk.Stream) == {"usage", "completion", "aclose"}
    assert public(sdk.HttpReply) == {"status", "content_type"}
    assert inspect.signature(sdk.Client.stream).parameters == (
        inspect.signature(sdk.Client.generate).parameters
    )


def test_importing_the_sdk_loads_no_heavy_library():
    program = "import sys, triton_vllm_client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"grpc", "numpy", "opentelemetry", "tritonclient"} & set(loaded)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sdk.Client(api_key="a\nb"), "api_key must be printable"),
        (lambda: sdk.Client(api_key="a", metadata={"Authorization": "b"}), "not both"),
        (lambda: sdk.Client("grpc://localhost:8001"), "without a scheme"),
        (lambda: sdk.Client("localhost:80001"), "url must be"),
        (lambda: sdk.Client("a:1,,b:2"), "url must be"),
        (lambda: sdk.Client([]), "url must be"),
        (lambda: sdk.Client(8001), "url must be"),
        (lambda: sdk.Client(model=""), "model must be"),
        (lambda: sdk.Client(retry=3), "retry must be"),
        (lambda: sdk.Client(on_retry=3), "on_retry must be"),
        (lambda: sdk.Client(tls=True), "tls must be"),
        (lambda: sdk.Client(metadata={"a b": "secret"}), "metadata name"),
        (lambda: sdk.Client(metadata={"key": "secret\r\nx: y"}), "'key' must be printable"),
        (lambda: sdk.Retry(max_wait=-1), "max_wait must be"),
        (lambda: sdk.Retry(resume_wait=float("nan")), "resume_wait must be"),
        (lambda: sdk.Retry(max_silence=1), "at least 2"),
        (lambda: sdk.TLS(ca_file="missing.pem"), "'missing.pem'"),
        (lambda: sdk.TLS(ca_file=__file__), "as a PEM file"),
        (lambda: sdk.TLS(cert_file=__file__), "given together"),
        (lambda: sdk.TLS(cert_file=__file__, key_file=__file__), "certificate and its"),
    ],
)
def test_bad_settings_are_named(make, words):
    with pytest.raises(sdk.InvalidArgumentError, match=words) as raised:
        make()
    assert "secret" not in str(raised.value)


def test_connection_flags(tmp_path, capsys):
    parser = argparse.ArgumentParser()
    add_connection_flags(parser)
    trustme.CA().cert_pem.write_to_path(authority := str(tmp_path / "ca.pem"))

    def options(*words):
        return connection_options(parser.parse_args(words))

    assert options("--tls-ca", authority, "--metadata", "Authorization=Basic a==") == {
        "tls": sdk.TLS(ca_file=authority),
        "metadata": {"authorization": "Basic a=="},
    }
    assert options("--tls") == {"tls": sdk.TLS(), "metadata": {}}
    assert options() == {"tls": None, "metadata": {}}
    with pytest.raises(SystemExit):
        options("--metadata", "secret")
    complaint = capsys.readouterr().err
    assert "expected KEY=VALUE" in complaint
    assert "secret" not in complaint
