"""The private folder of one run: Triton's backend directory, temporary files and credentials."""

import contextlib
import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import triton_vllm_protocol
import triton_vllm_server
from triton_vllm_server.launcher.supervision import reaper

_PREFIX = "llm-server-run-"
_IN_USE = "in-use"
PLAIN_PATH = re.compile(r"[\w./@+-]+", re.ASCII)
"""Triton starts its stub through a shell, without quoting the paths that it passes."""


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.backends = folder / "backends"
        self.code = folder / "code"
        self.repository = folder / "models"
        self.mirror = folder / "mirror"
        self.faults_file = folder / "faults.json"
        self.temporary = folder / "tmp"
        self.drain_file = folder / "drain"
        self.http_socket = folder / "http.sock"
        self.target_file = folder / "endpoint.json"

    @classmethod
    @contextlib.contextmanager
    def create(cls) -> Iterator["Workspace"]:
        for other in cls.existing():
            if not other.is_locked():  # its launcher and its reaper were both killed
                reaper.remove_workspace(other.folder)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=_parent()))
        # The lock also keeps systemd from clearing the folder of a long-running server.
        lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / _IN_USE).touch()
            yield cls(folder)
        finally:
            reaper.remove_workspace(folder)
            os.close(lock)

    @classmethod
    def existing(cls) -> Iterator["Workspace"]:
        """This user's workspaces."""
        for folder in _parent().glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):
                if folder.lstat().st_uid == os.getuid() and (folder / _IN_USE).exists():
                    yield cls(folder)

    def is_locked(self) -> bool:
        try:
            lock = os.open(self.folder, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(lock)
        return False

    def install_backend(self, runtime_backends: Path, entry_point: Path) -> None:
        """Offer the runtime's backends, with the launcher's own code as `vllm`."""
        (self.backends / "vllm").mkdir(parents=True)
        (self.backends / "vllm" / "model.py").write_bytes(entry_point.read_bytes())
        for backend in runtime_backends.iterdir():
            if backend.is_dir() and backend.name != "vllm":
                (self.backends / backend.name).symlink_to(backend)
        # Only these two packages: the launcher's others would shadow the runtime's.
        self.code.mkdir()
        for package in (triton_vllm_protocol, triton_vllm_server):
            (self.code / package.__name__).symlink_to(os.path.abspath(package.__path__[0]))


def _parent() -> Path:
    # vLLM makes Unix sockets in here, and their paths may not exceed 107 bytes.
    usual = tempfile.gettempdir()
    return Path(usual if len(usual) <= 32 and PLAIN_PATH.fullmatch(usual) else "/tmp")
