"""A start that cannot work ends with a short message and its remedy."""

import http.server
import re
import socket
import threading
from pathlib import Path

import pytest

from tests.launcher.launch import refusal, repository
from tests.support.models import Model, scripted, tiny
from tests.support.runtime import ROOT
from triton_vllm_server.launcher.options import parse


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--grpc-port=70000"], "--grpc-port: it must be an integer from 0 to 65535"),
        (["--drain-timeout=nan"], "--drain-timeout: it must be a number"),
        (["--log-verbose=1"], "tritonserver's own flags go after `--`"),
        (["--model-repository=a", "--lora=a=b"], "belong in each model's model.json"),
        (["--tls-cert=a"], "--tls-cert and --tls-key go together"),
        (["--tls-client-ca=a"], "--tls-client-ca needs --tls-cert"),
        (["--tls"], "--tls needs --check"),
        (["--gateway-args=--access-log"], "need --gateway-port"),
        (["--gateway-port=0", "--gateway-args=--port 9"], "with --gateway-host and"),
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
        (["--", "--no-such-flag"], "unrecognized option '--no-such-flag'"),
    ],
)
def test_a_wrong_setting(flags, message):
    assert message in refusal(*flags)


def test_a_busy_port_even_if_its_holder_would_share_it():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        message = refusal(f"--grpc-port={port}", "--", "--reuse-grpc-port=true")
    assert f"port {port} is in use" in message
    assert "--grpc-port" in message


def test_a_failed_load_names_the_model_and_keeps_the_log(tmp_path):
    models = repository(tmp_path, chat=scripted(stall_timeout="soon"))
    message = refusal(f"--model-repository={models}")
    assert re.search("chat did not load: .*stall_timeout", message)
    saved = Path(re.search(r"The log is in (.*)", message)[1])
    assert "failed to load all models" in saved.read_text()
    saved.unlink()


def test_a_failure_in_the_engines_own_process_gives_its_cause(tmp_path):
    models = repository(tmp_path, big=tiny(kv_cache_memory_bytes=1 << 50))
    message = refusal(f"--model-repository={models}")
    assert re.search("big did not load: ValueError: Available memory", message)
    assert "lower kv_cache_memory_bytes" in message


def test_a_python_process_that_dies_while_loading(tmp_path):
    dies = (
        "import os\nclass TritonPythonModel:\n def initialize(self, _): os.kill(os.getpid(), 9)\n"
    )
    config = scripted().config + 'input [{name: "a" data_type: TYPE_BOOL dims: [1]}]'
    model = Model(None, model_py=dies + " def execute(self, _): pass\n", config=config)
    assert "out of memory" in refusal(f"--model-repository={repository(tmp_path, big=model)}")


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_wrong_model_name():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        try:
            message = refusal("--model=nobody/no-such-model", env=endpoint)
        finally:
            hub.shutdown()
    assert re.search("vllm_model did not load: .*nobody/no-such-model", message)
    assert "Check the model's name" in message
