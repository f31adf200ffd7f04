"""The stub's side of the warm parent: starts it where none runs, and asks it for a process."""

import asyncio
import contextlib
import fcntl
import functools
import hashlib
import os
import socket
import subprocess
import sys
import time
from typing import Final

import psutil

from triton_vllm_server.config.server_folder import ServerFolder, socket_address

_CONNECT_SECONDS: Final = 10
_REVIVE_SECONDS: Final = 3


def python_command(module: str, function: str, *numbers: int) -> list[str]:
    """Calls a function in a new interpreter that finds what this one finds."""
    code = f"import sys; sys.path[:] = {sys.path!r}; import {module} as m; m.{function}(*{numbers})"
    return [sys.executable, "-X", "utf8", "-c", code]  # the stub's own locale is ASCII


class ParentLink:
    def __init__(self, server: ServerFolder) -> None:
        self._server = server
        # vLLM reads variables as it is imported, so a model.py that sets some gets its own parent.
        identity = repr((sys.executable, __file__, sorted(os.environ.items())))
        name = hashlib.blake2b(identity.encode(errors="replace"), digest_size=3).hexdigest()
        self._address = server.path / f"{name}.sock"
        self._lock = server.path / f"{name}.pid"
        self._next_look = 0.0

    async def revive(self) -> None:
        """Replace a parent that has died, before an engine has to wait for that."""
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _REVIVE_SECONDS
        if self._lock.exists():
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                await asyncio.to_thread(self._start_unless_running)

    def _start_unless_running(self) -> None:
        """The parent holds the lock for life. It listens from the start, so callers just wait."""
        self._server.make()
        with self._lock.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            self._address.unlink(missing_ok=True)
            with (
                socket.socket(socket.AF_UNIX) as listener,
                socket_address(self._address) as address,
            ):
                listener.bind(address)
                listener.listen(socket.SOMAXCONN)
                passed = (listener.fileno(), lock.fileno())
                command = python_command(
                    f"{__package__}.parent", "run_parent", self._server.triton, *passed
                )
                subprocess.run(command, pass_fds=passed, stdin=subprocess.DEVNULL, check=True)

    def connect(self) -> socket.socket:
        """A new process answers each connection."""
        self._end_if_frozen()
        deadline = time.monotonic() + _CONNECT_SECONDS
        while True:
            self._start_unless_running()
            connection = socket.socket(socket.AF_UNIX)
            try:
                with socket_address(self._address) as address:
                    connection.connect(address)
                return connection
            except OSError:  # another stub is just starting it
                connection.close()
                if time.monotonic() > deadline:
                    self._lock.unlink(missing_ok=True)  # so that the next try starts a new one
                    raise
                time.sleep(0.02)

    def _end_if_frozen(self) -> None:
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            parent = psutil.Process(int(self._lock.read_text()))
            if parent.status() == psutil.STATUS_STOPPED:
                parent.kill()


@functools.cache
def link_to_parent(server: ServerFolder) -> ParentLink:
    return ParentLink(server)
