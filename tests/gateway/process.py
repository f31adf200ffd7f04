"""A real `llm-gateway` on a free port."""

import json
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai

from tests.support.runtime import command
from tests.support.waiting import wait_until

_LISTENING = re.compile(r"listening on (\S+)")
_SERVING_GRPC = re.compile(r"serving gRPC at (\S+)")


class Gateway:
    """Leaving the `with` block checks that it stops cleanly and never crashed in a request."""

    def __init__(self, triton, *flags, env=None, verify=False, command=command):
        self._line = [command("llm-gateway"), "--url", triton, "--port", 0, *flags]
        self._env = os.environ | (env or {})
        self._verify = verify
        self._exit_status = 0

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile(prefix="llm-gateway-", suffix=".log")
        self.process = subprocess.Popen(
            list(map(str, self._line)), stdout=self._log, stderr=self._log, env=self._env
        )

        def address():
            assert self.process.poll() is None, self.log
            return _LISTENING.search(self.log)

        self.url = wait_until(address, "the gateway to listen")[1]
        self.grpc = (door := _SERVING_GRPC.search(self.log)) and door[1]
        self.http = httpx.Client(
            base_url=self.url,
            timeout=300,
            trust_env=False,
            verify=self._verify,
            limits=httpx.Limits(max_connections=None),
        )
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        with self._log:
            try:
                assert self.process.wait(60) == self._exit_status, self.log
            finally:
                self.process.kill()
            assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def manage(self, key, *words, status=0):
        """Run one of the commands that take `--gateway`, and return all that it prints."""
        line = [command("llm-gateway"), *map(str, words), "--gateway", self.url]
        env = os.environ | {"TRITON_VLLM_API_KEY": key}
        done = subprocess.run(line, capture_output=True, text=True, env=env)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    def kill(self):
        self.process.kill()
        self._exit_status = self.process.wait()

    def openai(self, key="unused"):
        """OpenAI's official client."""
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def json(self, path, **body):
        reply = self.post(path, **body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    @contextmanager
    def stream(self, path, **body):
        """The reply's pieces as they arrive. Leaving the block early hangs up."""
        with self.http.stream("POST", path, json=body) as reply:
            assert reply.status_code == 200, reply.read()
            yield reply.iter_bytes()

    def frames(self, **body):
        return split_frames(self.post("/worker_generate_stream", **body).content)


def split_frames(data):
    *frames, rest = data.split(b"\0")
    assert rest == b""
    return [json.loads(frame) for frame in frames]


def split_events(data):
    """The payloads of server-sent events; `[DONE]` stays text."""
    payloads = [line[6:] for line in data.split(b"\n") if line.startswith(b"data: ")]
    return ["[DONE]" if each == b"[DONE]" else json.loads(each) for each in payloads]
