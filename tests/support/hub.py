"""The tests' public models are downloaded once, and then used offline.

Otherwise every start of a server asks the hub some thirty questions, and fails with any of them.
"""

import contextlib
import hashlib
import http.server
import json
import os
import re
import subprocess
import threading
import urllib.parse

from filelock import FileLock

from tests.support.runtime import CACHE, SCRIPTS, runtime_python
from tests.support.weights import CROSS_ENCODER, MINILM, SMOLLM, SMOLVLM, WHISPER


def download(*models):
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "hub.lock"):
        line = [runtime_python(), SCRIPTS / "download_models.py", *models]
        subprocess.run(line, env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)


def go_offline():
    """For this process and all that it starts."""
    if os.environ.get("HF_HUB_OFFLINE") != "1":
        download(SMOLLM, MINILM, SMOLVLM, CROSS_ENCODER, WHISPER)
        os.environ["HF_HUB_OFFLINE"] = "1"


@contextlib.contextmanager
def mock_hub(repositories, cache):
    """A Hub on loopback, with these files by their names. Yields a server's variables for it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path, status, data = urllib.parse.unquote(self.path), 404, b""
            if listed := re.match(r"/api/models/(.+)/tree/", path):
                names = repositories.get(listed[1], ())
                entries = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in names]
                status, data = 200, json.dumps(entries).encode()
            elif (named := re.match(r"/(.+)/resolve/[^/]+/(.+)", path)) and (
                file := repositories.get(named[1], {}).get(named[2])
            ):
                status, data = 200, file.read_bytes()
            self.send_response(status)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("X-Error-Code", "EntryNotFound" * (status == 404))
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            endpoint = f"http://127.0.0.1:{server.server_port}"
            yield {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
        finally:
            server.shutdown()
