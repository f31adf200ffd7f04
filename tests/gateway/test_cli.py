import socket
import subprocess
import sys

import pytest

from tests.support.runtime import command
from triton_vllm_gateway.cli import main


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--port 70000", "--port"),
        ("--max-wait nan", "--max-wait"),
        ("--alias name", "NAME=MODEL"),
        ("--alias a=b --alias a=c", "twice"),
        ("--https-key empty", "--https-cert"),
        ("--api-key-file missing", "missing"),
        ("--api-key-file empty", "empty holds no key"),
        ("--controller-address localhost:21001", "must be a URL"),
        ("--controller-address http://127.0.0.1:1 --host 0.0.0.0", "--worker-address"),
        ("--controller-address http://127.0.0.1:1 --api-key-file key", "--worker-address"),
        ("--conv-template key", "key: JSON is malformed"),
        ("--conv-template missing", "missing is n"),
    ],
)
def test_a_bad_flag_is_named(flags, complaint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "key").write_text("secret")
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())
    assert complaint in capsys.readouterr().err.splitlines()[-1]


def test_an_empty_key_variable_does_not_leave_the_gateway_open(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_VLLM_API_KEYS", " , ")
    with pytest.raises(SystemExit):
        main([])
    assert "holds no key" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--port {busy}", "cannot listen"),
        ("--port 0 --https-cert missing.pem", "missing.pem"),
        ("--port 0 --tls-ca missing.pem", "missing.pem"),
        ("--port 0 --url http://", "url"),
    ],
)
def test_a_failed_start_is_one_line(flags, complaint):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        line = [command("llm-gateway"), *flags.format(busy=busy.getsockname()[1]).split()]
        result = subprocess.run(line, capture_output=True, text=True, timeout=120)
    (message,) = result.stderr.splitlines()
    assert (result.returncode, complaint in message) == (1, True)


def test_help_does_not_wait_for_grpc():
    line = [sys.executable, "-X", "importtime", "-m", "triton_vllm_gateway", "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "--controller-address" in result.stdout
    assert "grpc" not in result.stderr
