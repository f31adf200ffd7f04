"""The results file itself: claiming it, appending to it and replacing it."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Final

from triton_vllm_client.batch.errors import JobError

STANDARD_OUTPUT: Final = "-"
RECORD_SUFFIX: Final = ".job.json"
JOURNAL_SUFFIX: Final = ".job.db"
_NEW_SUFFIX: Final = ".job.new"
_NO_LOCKS: Final = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class ResultsFile:
    """Opening it changes nothing. A pipe, device or standard stream is only ever appended to."""

    def __init__(self, name: str, inputs: Mapping[str, str | int]) -> None:
        """`inputs` are the files that must not be overwritten, by what to call each."""
        self.name = "standard output" if name == STANDARD_OUTPUT else name
        self.path = Path(os.path.realpath(name))
        self.created = False
        self.standard_stream = standard_stream(name)
        try:
            self._refuse_inputs(name, inputs)
            if self.standard_stream:
                self._fd = os.dup(self.standard_stream)
            elif os.path.exists(name) and not os.path.isfile(name):
                self._fd = os.open(name, os.O_WRONLY)
            else:
                self._fd = self._claim()
        except OSError as error:
            raise JobError(f"cannot write {self.name}: {error.strerror}") from error
        self.resumable = not self.standard_stream and stat.S_ISREG(os.fstat(self._fd).st_mode)
        self.is_terminal = os.isatty(self._fd)

    @property
    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def beside(self, suffix: str) -> Path:
        return self.path.with_name(self.path.name + suffix)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._fd, size, offset)

    def seek(self, offset: int) -> None:
        os.lseek(self._fd, offset, os.SEEK_SET)

    def cut(self, size: int) -> None:
        """Drop everything after `size` bytes, and go on from there."""
        self.created = False
        if self.resumable:
            os.ftruncate(self._fd, size)
            self.seek(size)

    def append(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(self._fd, view) :]

    def sync(self) -> None:
        if self.resumable:
            os.fsync(self._fd)

    def replace(self, pieces: Iterable[bytes]) -> None:
        """Swap in new content at once. A reader, or a crash, sees all of it or none."""
        new_path = self.beside(_NEW_SUFFIX)
        new_path.unlink(missing_ok=True)
        fd = os.open(new_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            self._lock(fd)
            with open(fd, "wb", closefd=False) as file:
                file.writelines(pieces)
            shutil.copymode(self.path, new_path)
            os.fsync(fd)
            new_path.replace(self.path)
        except BaseException:
            os.close(fd)
            new_path.unlink(missing_ok=True)
            raise
        os.close(self._fd)
        self._fd = fd
        sync_folder(self.path.parent)

    def close(self) -> None:
        if self.created:  # only to hold the lock
            self.path.unlink(missing_ok=True)
        os.close(self._fd)

    def _refuse_inputs(self, name: str, inputs: Mapping[str, str | int]) -> None:
        targets: list[str | int | Path] = [self.standard_stream or name]
        if self.path.name:
            targets += map(self.beside, (RECORD_SUFFIX, JOURNAL_SUFFIX, _NEW_SUFFIX))
        for label, source in inputs.items():
            if any(_same_file(source, target, regular_only=True) for target in targets):
                raise JobError(f"{self.name} would overwrite {label}; name another --results-file")

    def _claim(self) -> int:
        """Lock the file itself, so that no link or other spelling gets around the lock."""
        if self.path.exists() and not os.access(self.path.parent, os.W_OK):
            raise JobError(f"cannot keep a record beside {self.name}: its folder is read-only")
        while True:
            existed = self.path.exists()
            fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            self._lock(fd)
            if _same_file(fd, self.path):  # its last holder may just have replaced or removed it
                self.created = not existed
                return fd
            os.close(fd)

    def _lock(self, fd: int) -> None:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobError(
                f"another run is writing {self.name}; wait for it, or name another --results-file"
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise JobError(
                f"{self.name} is on a file system without locks; write to another, "
                "or to standard output with --results-file -"
            ) from error


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    with suppress(OSError):  # some file systems cannot
        os.fsync(fd)
    os.close(fd)


def standard_stream(name: str) -> int | None:
    """Opening /dev/stdout anew would empty a file that the shell was told to append to."""
    if name == STANDARD_OUTPUT:
        return 1
    if _same_file(name, os.devnull):
        return None
    return next((fd for fd in (1, 2) if _same_file(name, fd)), None)


def _same_file(one: str | int | Path, other: str | int | Path, regular_only: bool = False) -> bool:
    try:
        first, second = os.stat(one), os.stat(other)
    except OSError:
        return False
    return os.path.samestat(first, second) and (stat.S_ISREG(first.st_mode) or not regular_only)
