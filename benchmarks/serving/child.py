"""A process that the benchmark starts, with its own log and a tree that can be paused."""

import dataclasses
import json
import os
import re
import select
import signal
import subprocess
import tempfile

import httpx
import psutil

from tests.support.processes import send_signal, tree
from tests.support.runtime import ROOT
from tests.support.waiting import wait_until

PATIENCE = 1800


class Child:
    def __init__(self, name, line, env=(), **pipes):
        self.name = name
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log} | pipes
        environment = os.environ | dict(env)
        words = [str(word) for word in line]
        self.popen = subprocess.Popen(words, cwd=ROOT, env=environment, text=True, **streams)
        self.process = psutil.Process(self.popen.pid)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        family = tree(self.process)
        send_signal(family, signal.SIGCONT)
        self._ask_to_end()
        try:
            self.popen.wait(30)
        except subprocess.TimeoutExpired:
            pass
        finally:
            send_signal(family, signal.SIGKILL)
            self.popen.wait()
            self._log.close()

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def pause(self):
        send_signal(tree(self.process), signal.SIGSTOP)

    def resume(self):
        send_signal(tree(self.process), signal.SIGCONT)

    def failure(self, what):
        # vLLM names the cause in a worker's traceback, far above the end of the log.
        errors = dict.fromkeys(re.findall(r"\b\w+Error: .*", self.log))
        return RuntimeError("\n".join([f"{self.name} {what}:", self.log[-2000:], *errors]))

    def _ask_to_end(self):
        self.popen.terminate()


class HttpServer(Child):
    def __init__(self, name, line, port, env=()):
        super().__init__(name, [*line, "--host", "127.0.0.1", "--port", port], env)
        self.port = port

    def wait_until_ready(self):
        with httpx.Client(trust_env=False, timeout=60) as client:
            wait_until(lambda: self._is_ready(client), f"{self.name} to be ready", PATIENCE)

    def _is_ready(self, client):
        if self.popen.poll() is not None:
            raise self.failure("exited")
        try:
            return client.get(f"http://127.0.0.1:{self.port}/health").is_success
        except httpx.TransportError:
            return False


class Worker(Child):
    """A load generator from `clients`."""

    def __init__(self, name, python, client, options, env=()):
        line = [python, "-m", "benchmarks.serving.worker", client, json.dumps(options, default=str)]
        super().__init__(name, line, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def wait_until_ready(self):
        self._reply()

    def run(self, cell):
        print(json.dumps(dataclasses.asdict(cell)), file=self.popen.stdin, flush=True)
        return self._reply()

    def _reply(self):
        if not select.select([self.popen.stdout], [], [], PATIENCE)[0]:
            raise self.failure(f"gave no answer in {PATIENCE} s")
        if not (line := self.popen.stdout.readline()):
            raise self.failure("failed")
        return json.loads(line)

    def _ask_to_end(self):
        self.popen.stdin.close()
