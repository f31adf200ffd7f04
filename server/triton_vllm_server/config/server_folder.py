"""A private folder in which the stubs of one Triton meet, with or without `llm-server`."""

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Self, TypeVar

import msgspec
import psutil

from triton_vllm_protocol.control import DRAIN_FILE_VARIABLE
from triton_vllm_server.config.files import write_whole
from triton_vllm_server.config.settings import SettingsError

_T = TypeVar("_T")


@dataclass(frozen=True)
class ServerFolder:
    triton: int  # its process id
    path: Path

    @classmethod
    def of(cls, triton: int) -> Self:
        # With its start time in ticks, since a container's Triton has the same id each time.
        started = Path(f"/proc/{triton}/stat").read_text().rpartition(")")[2].split()[19]
        return cls(triton, Path(tempfile.gettempdir(), f"triton-vllm-{triton}-{started}"))

    def make(self) -> Path:
        """Before each use, since a cleaner of old temporary files may have been by."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        found = self.path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
            raise SettingsError(f"{self.path} belongs to another user; set TMPDIR")
        return self.path


@contextlib.contextmanager
def socket_address(file: Path) -> Iterator[str]:
    """A name for it within the 107 bytes of a Unix socket's, however long its path is."""
    folder = os.open(file.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{file.name}"
    finally:
        os.close(folder)


class Records(Generic[_T]):
    """A small record that each stub keeps up to date for all to read. It ends with its process."""

    def __init__(self, folder: ServerFolder, topic: str, kind: type[_T], key: str = "") -> None:
        self.key = key or f"{os.getpid()}-{id(self)}"
        self._folder = folder
        self._topic = topic
        self._decode = msgspec.json.Decoder(kind).decode
        self._own: _T | None = None

    def publish(self, record: _T | None) -> None:
        """None withdraws it."""
        file = self._folder.make() / f"{self.key}.{self._topic}"
        if record is None:
            file.unlink(missing_ok=True)
        elif record != self._own or not file.exists():
            write_whole(file, msgspec.json.encode(record))
        self._own = record

    def others(self) -> dict[str, _T]:
        records = {}
        for file in self._folder.path.glob(f"*.{self._topic}"):
            with contextlib.suppress(OSError, psutil.Error):
                owner = psutil.Process(int(file.stem.partition("-")[0]))
                if file.stem != self.key and owner.status() != psutil.STATUS_ZOMBIE:
                    records[file.stem] = self._decode(file.read_bytes())
        return records

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For reading the others' records and publishing one's own as one step."""
        with (self._folder.make() / f"{self._topic}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def is_draining() -> bool:
    return os.path.exists(os.environ.get(DRAIN_FILE_VARIABLE, ""))
