"""The results file itself: claiming it, appending to it and replacing it."""

import errno
import fcntl
import hashlib
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO, Final

from triton_vllm_client.batch.errors import JobError

STANDARD_OUTPUT: Final = "-"
RECORD_SUFFIX: Final = ".job.json"
JOURNAL_SUFFIX: Final = ".job.db"
ROWS_SUFFIX: Final = ".job.jsonl"
REPORT_SUFFIX: Final = ".job.report.json"
NEW_SUFFIX: Final = ".job.new"
# In the order in which they are set aside: a kill between two leaves no record of other results.
_PARTS: Final = (
    RECORD_SUFFIX,
    f"{JOURNAL_SUFFIX}-wal",
    JOURNAL_SUFFIX,
    "",
    ROWS_SUFFIX,
    REPORT_SUFFIX,
)
_NO_LOCKS: Final = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class ResultsFile:
    """Opening it changes nothing. A pipe, device or standard stream is only ever appended to.

    For a format that cannot be appended to, the rows are `staged` in a file beside the results.
    Every method is then about that file, until `publish` makes the results themselves.
    """

    def __init__(self, name: str, inputs: Mapping[str | int, str], staged: bool) -> None:
        """`inputs` are the files that must not be overwritten, with what to call each."""
        self.name = "standard output" if name == STANDARD_OUTPUT else name
        self.staged = staged
        self.target = Path(os.path.realpath(name))
        self.path = Path(f"{self.target}{ROWS_SUFFIX}") if staged else self.target
        self.created = False
        self.standard_stream = standard_stream(name)
        is_special = os.path.exists(name) and not os.path.isfile(name)
        if staged and (self.standard_stream or is_special):
            raise JobError(f"this format needs an ordinary file, which {self.name} is not")
        try:
            self._refuse_inputs(name, inputs)
            if self.standard_stream:
                self._fd = os.dup(self.standard_stream)
            elif is_special:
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

    @property
    def is_published(self) -> bool:
        return self.staged and self.target.exists()

    def beside(self, suffix: str) -> Path:
        return Path(f"{self.target}{suffix}")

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
        with written_whole(self.path, draft := self.beside(NEW_SUFFIX)) as file:
            self._lock(file.fileno())
            shutil.copymode(self.path, draft)
            file.writelines(pieces)
            fd = os.dup(file.fileno())  # which keeps the lock
        os.close(self._fd)
        self._fd = fd

    def publish(self, write: Callable[[IO[bytes]], None], note: Callable[[str], None]) -> None:
        """`note` gets the digest of the results before they appear."""
        with written_whole(self.target, draft := self.beside(NEW_SUFFIX)) as file:
            shutil.copymode(self.target if self.is_published else self.path, draft)
            write(file)
            file.flush()
            note(digest_of(draft))

    def set_aside(self) -> str | None:
        """Give what is there, with its record, the next numbered name. Returns that, if any."""
        if not self.resumable or not any(map(_has_content, map(self.beside, ("", ROWS_SUFFIX)))):
            return None
        stem, suffix = self.target.stem, self.target.suffix
        names = (self.target.with_name(f"{stem}.{number}{suffix}") for number in count(1))
        new = next(name for name in names if not any(os.path.lexists(f"{name}{p}") for p in _PARTS))
        mode = stat.S_IMODE(os.stat(self.target if self.target.exists() else self.path).st_mode)
        for part in _PARTS:
            if (old := self.beside(part)).exists() and not (self.created and old == self.path):
                old.rename(f"{new}{part}")
        if not self.created:
            claimed = self._claim()
            os.close(self._fd)
            self._fd = claimed
        os.fchmod(self._fd, mode)
        sync_folder(self.target.parent)
        return os.path.relpath(new) if not os.path.isabs(self.name) else str(new)

    def withdraw(self) -> None:
        """Remove an earlier job's results, lest they be taken for this one's."""
        if self.is_published:
            shutil.copymode(self.target, self.path)
            self.target.unlink()

    def close(self) -> None:
        if self.created:  # only to hold the lock
            self.path.unlink(missing_ok=True)
        os.close(self._fd)

    def _refuse_inputs(self, name: str, inputs: Mapping[str | int, str]) -> None:
        targets: list[str | int | Path] = [self.standard_stream or name]
        targets += map(self.beside, (RECORD_SUFFIX, JOURNAL_SUFFIX, ROWS_SUFFIX, NEW_SUFFIX))
        for source, label in inputs.items():
            if any(_same_file(source, target, regular_only=True) for target in targets):
                raise JobError(f"{self.name} would overwrite {label}; name another --results-file")

    def _claim(self) -> int:
        """Lock the file itself, so that no link or other spelling gets around the lock."""
        if self.path.exists() and not os.access(self.path.parent, os.W_OK):
            raise JobError(f"cannot keep a record beside {self.name}: its folder is read-only")
        if self.is_published and not os.access(self.target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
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


def belongs_to_a_job(results: str, path: str) -> bool:
    """Whether a file among the input's shards is a job's record, or an earlier run's results."""
    if re.search(r"\.job\.(jsonl?|report\.json|new|db(-wal|-journal)?)$", path):
        return True
    recorded = os.path.exists(os.path.realpath(path) + RECORD_SUFFIX)
    return (recorded or not os.path.getsize(path)) and _is_results_or_set_aside(path, results)


def _is_results_or_set_aside(path: str, results: str) -> bool:
    found, target = Path(os.path.realpath(path)), Path(os.path.realpath(results))
    numbered = rf"{re.escape(target.stem)}\.\d+{re.escape(target.suffix)}"
    is_set_aside = found.parent == target.parent and re.fullmatch(numbered, found.name)
    return _same_file(path, results) or bool(is_set_aside)


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def written_whole(path: Path, draft: Path) -> Iterator[IO[bytes]]:
    """A reader, or a crash, sees all of the new content or none."""
    draft.unlink(missing_ok=True)
    try:
        with draft.open("x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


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
