"""A stand-in for FastChat's controller."""

import http.server
import json
import threading
from contextlib import contextmanager


@contextmanager
def fake_controller():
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
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        server.url, server.posts = f"http://127.0.0.1:{server.server_port}", posts
        server.knows_worker = False
        try:
            yield server
        finally:
            server.shutdown()
