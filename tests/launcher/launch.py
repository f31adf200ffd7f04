"""`llm-server` with any flags, as an operator runs it."""

import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx
import psutil

from tests.support.processes import arguments, is_alive, send_signal, tree
from tests.support.runtime import command
from tests.support.waiting import wait_until

ANY_PORTS = ("--grpc-port=0", "--http-port=0", "--metrics-port=0")


def run(*flags, env=None, cwd=None):
    line = [command("llm-server"), *map(str, flags)]
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    return subprocess.run(
        line, capture_output=True, text=True, env=environment, cwd=cwd, timeout=500
    )


def refusal(*flags, env=None):
    """The message of a start that must fail briefly."""
    result = run(*ANY_PORTS, *flags, env=env)
    assert result.returncode in (1, 2), result.stderr
    assert result.stdout == ""
    assert "Traceback" not in result.stderr
    assert len(result.stderr.splitlines()) <= 8, result.stderr
    return result.stderr


def repository(folder, **models):
    for name, model in models.items():
        model.write(folder / name)
    return folder


def generate(http, prompt, model="vllm_model", **parameters):
    body = {"text_input": prompt, "exclude_input_in_output": True, "parameters": parameters}
    url = f"{http}/v2/models/{model}/generate"
    reply = httpx.post(url, json=body, timeout=300, trust_env=False)
    assert reply.status_code == 200, reply.text
    return reply.json()["text_output"]


def workspace_of(triton):
    """The run's private folder, by the backend directory that Triton was given."""
    flags = [each for each in arguments(triton) if each.startswith("--backend-directory=")]
    return Path(flags[-1].partition("=")[2]).parent


def shared_memory_of(processes):
    maps = "".join(Path(f"/proc/{each.pid}/maps").read_text() for each in processes)
    inodes = set(map(int, re.findall(r" (\d+) +/dev/shm/", maps)))
    return {Path(file.path) for file in os.scandir("/dev/shm") if file.inode() in inodes}


def wait_until_gone(processes, files=()):
    wait_until(lambda: not any(map(is_alive, processes)), "the processes to end")
    wait_until(lambda: not any(file.exists() for file in files), f"the removal of {files}")


class Launched:
    """Leaving the block stops it, and checks that no process is left."""

    def __init__(self, *flags, env=None, **popen):
        self._line = [command("llm-server"), *ANY_PORTS, *map(str, flags)]
        self._popen = {"stdin": subprocess.DEVNULL, "env": os.environ | (env or {}), **popen}

    def __enter__(self):
        self._files = [tempfile.TemporaryFile("a+") for _ in range(2)]  # noqa: SIM115
        out, err = self._files
        self.process = subprocess.Popen(self._line, stdout=out, stderr=err, **self._popen)
        self._root = psutil.Process(self.process.pid)
        return self

    def __exit__(self, error_type, error, traceback):
        processes = self.processes()
        try:
            self.process.terminate()
            self.process.wait(120)
            wait_until_gone(processes)
        finally:
            send_signal(processes, signal.SIGKILL)
            if error_type:
                print(self.stderr[-6000:])
            for file in self._files:
                file.close()

    @property
    def stdout(self):
        return os.pread(self._files[0].fileno(), 1 << 24, 0).decode()

    @property
    def stderr(self):
        return os.pread(self._files[1].fileno(), 1 << 24, 0).decode()

    def processes(self):
        return tree(self._root)

    def ready(self):
        """The ready line's fields, such as `grpc` and `models`."""

        def is_ready():
            assert self.process.poll() is None, self.stderr
            return self.stdout.endswith("\n")

        wait_until(is_ready, "the ready line", 500)
        assert self.stdout.startswith("llm-server is ready: ")
        return dict(re.findall(r"(\w+)=(\S*)", self.stdout))
