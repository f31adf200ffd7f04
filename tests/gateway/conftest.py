import http.server
import threading

import pytest

from tests.gateway.process import Gateway
from tests.gateway.samples import png
from tests.support.server import Server, scripted


@pytest.fixture(scope="session")
def gateway(stack):
    with Gateway(stack.grpc, "--alias", "gpt-4=vllm_model", "--alias", "tuned=alpha") as running:
        yield running


@pytest.fixture(scope="session")
def client(gateway):
    with gateway.openai() as official:
        yield official


@pytest.fixture(scope="package")
def scripted_server():
    """Shared, so not for faults."""
    with Server({"vllm_model": scripted()}) as server:
        yield server


@pytest.fixture
def picture_host():
    """Serves a red picture on loopback, and lists the paths that were asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/red.png")
            self.end_headers()
            self.wfile.write(png("red"))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}", asked
        yield server
        server.shutdown()
