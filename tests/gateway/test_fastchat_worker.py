"""The worker's flags. FastChat's real controller is in `test_outside_programs.py`."""

import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.process import Gateway
from tests.support.scripted_engine import answer
from tests.support.waiting import wait_until
from tests.support.weights import adapter

CONV = {"name": "mine", "roles": ["Q", "A"], "sep_style": 1, "sep": "\n"}


@pytest.fixture
def controller():
    """Records what it is sent. Until `knows_worker` is set, it answers as after a restart."""
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            posts.append((self.path, body))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"exist": self.server.knows_worker}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        server.url, server.posts = f"http://127.0.0.1:{server.server_port}", posts
        server.knows_worker = False
        yield server
        server.shutdown()


def test_it_registers_and_again_when_forgotten_unless_told_not_to(scripted_server, controller):
    flags = ("--controller-address", controller.url)
    with (
        Gateway(scripted_server.grpc, *flags, "--no-register"),
        Gateway(scripted_server.grpc, *flags) as gateway,
    ):
        wait_until(lambda: len(controller.posts) >= 3, "a second registration")
        status = gateway.json("/worker_get_status")

    name = {"worker_name": gateway.url}
    registration = ("/register_worker", name | {"check_heart_beat": True, "worker_status": status})
    heartbeat = ("/receive_heart_beat", name | {"queue_length": 0})
    assert controller.posts[:3] == [registration, heartbeat, registration]


def test_it_registers_again_when_an_adapter_is_added(scripted_server, controller):
    controller.knows_worker = True
    table = scripted_server.version_folder("other") / "multi_lora.json"
    before = table.read_text()

    def registered_names():
        return [
            body["worker_status"]["model_names"]
            for _, body in controller.posts
            if "worker_status" in body
        ]

    with Gateway(scripted_server.grpc, "--controller-address", controller.url):
        wait_until(registered_names, "the first registration")
        try:
            table.write_text(json.dumps(json.loads(before) | {"late": str(adapter("delta"))}))
            wait_until(lambda: "late" in registered_names()[-1], "the new name")
        finally:
            table.write_text(before)
            wait_until(lambda: "late" not in scripted_server.status("other").adapters)
    assert ["late" in names for names in registered_names()[:2]] == [False, True]


def test_concurrency_interval_and_template(scripted_server, tmp_path):
    (tmp_path / "conv.json").write_text(json.dumps(CONV))
    flags = ("--limit-worker-concurrency", 1, "--stream-interval", 4)
    template = ("--conv-template", f"other={tmp_path / 'conv.json'}")
    with Gateway(scripted_server.grpc, *flags, *template) as gateway, ThreadPoolExecutor() as pool:
        frames = gateway.frames(prompt="a", max_new_tokens=11)
        assert [frame["usage"]["completion_tokens"] for frame in frames] == [1, 5, 9, 11]

        conv = gateway.json("/worker_get_conv_template", model="delta")["conv"]
        assert conv | CONV == conv
        assert gateway.json("/worker_get_conv_template")["conv"]["name"] == "vllm_model"

        with gateway.stream("/worker_generate_stream", prompt="!delay=0.05", max_new_tokens=50_000):
            waiting = pool.submit(gateway.json, "/worker_generate", model="other", prompt="a")
            wait_until(lambda: gateway.json("/worker_get_status")["queue_length"] == 2)
            assert not waiting.done()
        assert waiting.result()["text"] == "a" + answer("a", 256)
        assert gateway.json("/worker_get_status")["queue_length"] == 0
