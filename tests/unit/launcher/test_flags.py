"""A start that cannot work ends before Triton does, with a short message and its remedy."""

import datetime
import socket
from unittest.mock import Mock

import pytest
import trustme

from tests.launcher.launch import ANY_PORTS
from tests.launcher.test_tls import identity
from tests.support.models import Model
from tests.support.runtime import ROOT
from triton_vllm_server.launcher import cli, serve
from triton_vllm_server.launcher.command import triton_environment
from triton_vllm_server.launcher.options import parse


@pytest.fixture
def refusal(capsys, monkeypatch):
    # Either would outlast the call, in pytest's own process.
    monkeypatch.setattr(cli.signal, "signal", Mock())
    monkeypatch.setattr(serve, "ProcessGroups", Mock())

    def run(*flags):
        assert cli.main([*ANY_PORTS, *flags]) == 1
        out, err = capsys.readouterr()
        assert not out and len(err.splitlines()) <= 2
        return err

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grpc-port=70000"], "--grpc-port: it must be an integer from 0 to 65535"),
        (["--drain-timeout=nan"], "--drain-timeout: it must be a number"),
        (["--max-memory=0"], "--max-memory: it must be a number"),
        (["--idle-timeout=-1"], "--idle-timeout: it must be a number"),
        (["--log-verbose=1"], "tritonserver's own flags go after `--`"),
        (["--model-repository=a", "--lora=a=b"], "belong in each model's model.json"),
        (["--model-repository=hdfs://a/b"], "a folder, s3://, gs:// or as://"),
        (["--tls-cert=a"], "--tls-cert and --tls-key go together"),
        (["--tls-client-ca=a"], "--tls-client-ca needs --tls-cert"),
        (["--tls"], "--tls needs --check"),
        (["--gateway-args=--access-log"], "need --gateway-port"),
        (["--gateway-port=0", "--gateway-args=--port 9"], "with --gateway-host,"),
    ],
)
def test_a_wrong_flag(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(flags)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--http-port=15999", "--metrics-port=15999"], "are both 15999"),
        (["--host=192.0.2.1"], "not an address of this machine"),
        (["--model-repository=/no/such\x1b[2Jplace"], r"/no/such\x1b[2Jplace is not a folder"),
        ([f"--model-repository={ROOT}/model_repository/vllm_model"], "is one model, not a repos"),
        (["--runtime=/no/such/place"], "neither a Python nor an environment"),
        (["--vllm-wheel=/no/such.whl"], "is not a vLLM wheel"),
        (["--", "--grpc-use-ssl=true"], "Use --tls-cert"),
    ],
)
def test_a_wrong_setting(flags, message, refusal):
    assert message in refusal(*flags)


def test_a_busy_port_even_if_its_holder_would_share_it(refusal):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        message = refusal(f"--grpc-port={port}", "--", "--reuse-grpc-port=true")
    assert f"port {port} is in use" in message
    assert "--grpc-port" in message


@pytest.mark.parametrize("fault", ["is not the key of", "is valid only", "no PEM", "cannot read"])
def test_unusable_credentials_are_named(tmp_path, fault, refusal):
    issuer = trustme.CA()
    good = identity(tmp_path, issuer, "good")
    flags = {
        "is not the key of": [good[0], identity(tmp_path, issuer, "other")[1]],
        "is valid only": identity(tmp_path, issuer, "old", not_after=datetime.datetime(2001, 1, 1)),
        "no PEM": [*good, f"--tls-client-ca={tmp_path}/good.key"],
        "cannot read": [good[0], f"--tls-key={tmp_path}/missing"],
    }
    assert fault in refusal(*flags[fault])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--idle-timeout=60"], {"ON_DEMAND": "1", "IDLE_TIMEOUT": "60.0"}),
        (["--idle-timeout=60", "--model-repository=a"], {"IDLE_TIMEOUT": "60.0"}),
        (["--on-demand", "--max-memory=4"], {"ON_DEMAND": "1", "MAX_MEMORY": "4.0"}),
    ],
)
def test_what_the_memory_flags_tell_the_backend(flags, expected, tmp_path):
    runtime = Mock(environment={}, python=tmp_path)
    environment = triton_environment(parse(flags), runtime, Mock())
    names = ("ON_DEMAND", "IDLE_TIMEOUT", "MAX_MEMORY")
    told = {name: environment.get(f"TRITON_VLLM_{name}") for name in names}
    assert told == dict.fromkeys(names) | expected


def test_an_idle_timeout_that_applies_to_no_model_is_pointed_out(tmp_path, capsys):
    options = parse(["--idle-timeout=60", f"--model-repository={tmp_path}"])
    for on_demand in (False, True):
        Model({"model": "a", "on_demand": on_demand}).write(tmp_path / "chat")
        serve._repository(options, Mock())
        assert ("no model is on demand" in capsys.readouterr().err) != on_demand
