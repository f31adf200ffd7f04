"""A start that cannot work ends with a short message and its remedy."""

import http.server
import re
import threading
from pathlib import Path

import pytest

from tests.launcher.launch import refusal, repository
from tests.support.models import Model, scripted, tiny


def test_a_flag_that_triton_does_not_know_and_the_warning_beyond_loopback():
    message = refusal("--host=0.0.0.0", "--", "--no-such-flag")
    assert "unrecognized option '--no-such-flag'" in message
    assert "lacks later security fixes" in message


def test_a_failed_load_names_the_model_and_keeps_the_log(tmp_path):
    models = repository(tmp_path, chat=scripted(stall_timeout="soon"))
    message = refusal(f"--model-repository={models}")
    assert re.search("chat did not load: .*stall_timeout", message)
    saved = Path(re.search(r"The log is in (.*)", message)[1])
    assert "failed to load 'chat'" in saved.read_text()
    saved.unlink()


@pytest.mark.extended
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


@pytest.mark.extended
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
