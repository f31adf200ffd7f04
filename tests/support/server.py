"""A private `llm-server` on free ports.

with Server({"vllm_model": scripted(stall_timeout=2)}) as server:
    ...
"""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.endpoints import Endpoints
from tests.support.models import Model, scripted, tiny
from tests.support.processes import arguments, is_alive, role, send_signal, tree
from tests.support.runtime import command
from tests.support.waiting import wait_until

__all__ = ["Model", "Server", "StartError", "scripted", "tiny"]

READY_LINE = re.compile("^llm-server is ready", re.MULTILINE)
CRASH = re.compile(
    r"^.*(Signal \((6|7|11)\) received|Segmentation fault|terminate called|Fatal Python error"
    r"|Non-graceful termination|Stub process .* is not healthy).*$",
    re.MULTILINE,
)


class StartError(Exception):
    """`llm-server` exited before it was ready. The text is its log."""


class Server(Endpoints):
    """Leaving the `with` block checks that no process is left and that nothing crashed.

    `models` maps names to `Model`s; `flags` and `env` go to `llm-server`. `may_crash` waives the
    second check, and the kill methods set it. `verbose` puts all of Triton's lines in the log,
    since it reports some crashes only as information.
    """

    command = staticmethod(command)

    def __init__(self, models, *, flags=(), env=None, ports=None, may_crash=False, verbose=True):
        super().__init__(models, ports)
        self.flags = ["--verbose"] * verbose + list(flags)
        self.env = dict(env or {})
        self.may_crash = may_crash
        self.folder = Path(tempfile.mkdtemp(prefix="triton-vllm-test-"))
        self.repository = self.folder / "models"
        self.log_path = self.folder / "server.log"
        self.process = None
        self._seen = set()
        for name, model in models.items():
            model.write(self.repository / name)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            shutil.rmtree(self.folder)
            raise

    def __exit__(self, error_type, error, traceback):
        try:
            self.stop()
        finally:
            if error_type and issubclass(error_type, Exception):
                print(f"The end of the server's log:\n{self.log[-8000:]}")
            shutil.rmtree(self.folder)

    @property
    def log(self):
        """Standard output and error of every run so far."""
        return self.log_path.read_text(errors="replace")

    def version_folder(self, model=None):
        return self.repository / (model or self.model_names[0]) / "1"

    def start(self, timeout=900):
        """Start, or start again on the same ports, and wait for the ready line."""
        assert self.process is None or self.process.poll() is not None, "it is running already"
        ports = zip(("--grpc-port", "--http-port", "--metrics-port"), self.ports, strict=True)
        line = [self.command("llm-server"), "--model-repository", self.repository]
        line += [word for flag, port in ports for word in (flag, port)] + self.flags
        with self.log_path.open("a") as log:
            earlier = len(self.log)
            self.process = subprocess.Popen(
                [str(word) for word in line],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self.env,
            )
        self.launcher = psutil.Process(self.process.pid)

        def is_ready():
            if self.process.poll() is not None:
                raise StartError(self.log[earlier:])
            return READY_LINE.search(self.log[earlier:])

        wait_until(is_ready, "llm-server to be ready", timeout)
        self.processes()
        return self

    def stop(self, timeout=120):
        """Send SIGTERM, wait for the exit, check what is left, and return the exit status."""
        self.processes()
        try:
            self.process.terminate()
            exit_status = self.process.wait(timeout)
            deadline = time.monotonic() + 20
            while (left := self.processes()) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not left, f"processes outlived llm-server: {[arguments(each) for each in left]}"
        finally:
            self._kill_everything()
        assert self.may_crash or not self.crashes(), f"a crash is in the log:\n{self.log[-8000:]}"
        return exit_status

    def restart(self):
        self.stop()
        return self.start()

    def crashes(self):
        return [match[0] for match in CRASH.finditer(self.log)]

    def restarts(self):
        """The launcher's reason for each time that it has replaced Triton or the gateway."""
        return re.findall(r"^llm-server: (.*); restarting it", self.log, re.MULTILINE)

    def processes(self):
        """The launcher and its descendants, with any seen earlier that are now orphans."""
        if self.process is not None:
            self._seen.update(tree(self.launcher))
        self._seen = set(filter(is_alive, self._seen))
        return sorted(self._seen, key=lambda process: process.pid)

    def triton(self):
        """Triton's `psutil.Process`, or None while there is none. Likewise `stub` and `engine`."""
        return _first(self.processes(), "triton")

    def stub(self, model=None):
        name = model or self.model_names[0]
        folder = f"{self.repository.name}/{name}"
        own = [
            process
            for process in self.processes()
            if any(word == name or f"{folder}/" in f"{word}/" for word in arguments(process))
        ]
        return _first(own, "stub")

    def engine(self, model=None):
        """vLLM's engine core. The scripted engine has no process."""
        front_end = self.front_end(model)
        return front_end and _first(tree(front_end), "engine")

    def front_end(self, model=None):
        """The process that the warm parent forked for a model, and the core's parent."""
        title = f"triton-vllm: engine of {model or self.model_names[0]}"
        titled = [each for each in self.processes() if " ".join(arguments(each)).strip() == title]
        return min(titled, key=lambda each: each.create_time(), default=None)

    def warm_parent(self):
        return _first(self.processes(), "warm parent")

    def kill(self):
        """End the whole tree at once, as a power cut would. `start` brings it back."""
        self.may_crash = True
        self._kill_everything()

    def kill_triton(self, how=signal.SIGKILL):
        self.may_crash = True
        return _signalled(self.triton(), how)

    def kill_stub(self, model=None, how=signal.SIGKILL):
        self.may_crash = True
        return _signalled(self.stub(model), how)

    def kill_engine(self, model=None, how=signal.SIGKILL):
        return _signalled(self.engine(model), how)

    def wait_until_serving(self, model=None, timeout=300):
        wait_until(lambda: self.is_serving(model), "the model to serve", timeout)
        self.processes()

    def _kill_everything(self):
        send_signal(self.processes(), signal.SIGKILL)
        if self.process is not None:
            self.process.wait()
        wait_until(lambda: not self.processes(), "the killed processes to end")


def _first(processes, wanted):
    return next((process for process in processes if role(process) == wanted), None)


def _signalled(process, how):
    assert process is not None, "there is no such process in this server"
    process.send_signal(how)
    return process
