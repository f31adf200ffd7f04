"""`RESULTS.job.db`: every finished row's way into the results file, safe at each step.

A row is first committed to `waiting`, bytes and all, in whatever order it finishes. Once the rows
before it are there, it is appended to the file. Once the file is synced, it moves to `written`,
which keeps only what is needed to recognise it. A row in both tables is a retried one, whose new
bytes wait for the file to be replaced.
"""

import os
import sqlite3
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from itertools import accumulate, pairwise
from typing import IO, Final, NamedTuple

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.rows import Row, RowResult
from triton_vllm_client.batch.screens import printable
from triton_vllm_client.batch.writing.formats import ResultsFormat
from triton_vllm_client.batch.writing.results_file import (
    JOURNAL_SUFFIX,
    RECORD_SUFFIX,
    REPORT_SUFFIX,
    ROWS_SUFFIX,
    ResultsFile,
    digest_of,
)

_SYNC_SECONDS: Final = 5.0
_BUFFER_BYTES: Final = 1 << 18
_CHECKED_AT_ONCE, _MOST_CHECKED_BYTES = 512, 16 << 20
_SET_UP: Final = """
    PRAGMA locking_mode = EXCLUSIVE;  -- so WAL needs no shared memory, which NFS lacks
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA cache_size = -512;
    CREATE TABLE IF NOT EXISTS waiting (position INTEGER PRIMARY KEY, failed, source, body);
    CREATE TABLE IF NOT EXISTS written (position INTEGER PRIMARY KEY, failed, source, size, crc);
    CREATE TABLE IF NOT EXISTS published (sha256);
"""


class SavedRow(NamedTuple):
    failed: bool
    source: int  # a checksum of the input row
    files: int  # and of its pictures or its sound, or 0. The table's `source` has it from bit 32 on


@contextmanager
def storage_errors(file: ResultsFile) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, sqlite3.Error) as error:
        if getattr(error, "sqlite_errorname", None) in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            raise JobError(f"{file.name}{JOURNAL_SUFFIX} is damaged: {error}") from error
        cause = getattr(error, "strerror", None) or error
        raise JobError(
            f"cannot write {file.name} or the record beside it: {cause}; "
            "check the disk's free space and the folder's permissions"
        ) from error


def finished_rows(file: ResultsFile) -> int:
    """Of whichever job last wrote these results."""
    with closing(
        sqlite3.connect(f"{file.beside(JOURNAL_SUFFIX).as_uri()}?mode=rw", uri=True)
    ) as db:
        db.executescript(_SET_UP)
        return _count(db)[0]


def _count(db: sqlite3.Connection) -> tuple[int, int]:
    finished, failed = db.execute(
        "SELECT sum(rows), total(failed) FROM ("
        "SELECT count(*) AS rows, total(failed) AS failed FROM written UNION ALL "
        "SELECT count(*) - count(old.failed), total(waiting.failed) - total(old.failed) "
        "FROM waiting LEFT JOIN written AS old USING (position))"
    ).fetchone()
    return finished, int(failed)


class ResultsJournal:
    """The results do not change before `start` or `recover`."""

    def __init__(self, file: ResultsFile, format: ResultsFormat) -> None:
        self.file = file
        self.format = format
        self._buffer: list[tuple[int, bool, int, bytes]] = []
        self._buffer_bytes = 0
        self._synced = 0  # rows in `written`
        self._next = 0  # rows in the file
        self._end = len(format.header)  # bytes in the file
        self._checkpoint_at = time.monotonic()

    @cached_property
    def _db(self) -> sqlite3.Connection:
        # SQLite keeps a database without a name in a temporary file.
        path = self.file.beside(JOURNAL_SUFFIX) if self.file.resumable else ""
        db = sqlite3.connect(path, check_same_thread=False)  # `map` reads in another, by turns
        db.executescript(_SET_UP)
        db.create_function("crc32", 1, zlib.crc32)
        return db

    def start(self, write_record: Callable[[ResultsFile], None]) -> None:
        """Forget any earlier job. In this order, a kill leaves a file that any run may start on."""
        file = self.file
        file.withdraw()
        file.cut(0)
        if file.resumable:
            file.beside(RECORD_SUFFIX).unlink(missing_ok=True)
            file.beside(REPORT_SUFFIX).unlink(missing_ok=True)
            if not file.staged:
                file.beside(ROWS_SUFFIX).unlink(missing_ok=True)
            for suffix in ("-wal", "-journal", ""):
                file.beside(JOURNAL_SUFFIX + suffix).unlink(missing_ok=True)
            # It holds answers, so it is as private as the results.
            file.beside(JOURNAL_SUFFIX).touch(stat.S_IMODE(os.stat(file.path).st_mode))
            self._checkpoint()  # makes the tables
            write_record(file)
        file.append(self.format.header)

    def check_exists(self) -> None:
        path = self.file.beside(JOURNAL_SUFFIX)
        if not path.is_file() or not path.stat().st_size:
            raise JobError(f"{self.file.name}{JOURNAL_SUFFIX} is missing; the job cannot go on")

    def saved(self, row: Row) -> SavedRow | None:
        """How a row ended, or None if it has not."""
        for table in ("waiting", "written"):
            query = f"SELECT failed, source FROM {table} WHERE position = ?"
            if found := self._db.execute(query, (row.position,)).fetchone():
                return SavedRow(found[0], found[1] & 0xFFFFFFFF, found[1] >> 32)
        return None

    def bodies(self) -> Iterator[bytes | None]:
        """Of a finished job, each row as it is in the file, or None if it failed."""
        offset = len(self.format.header)
        for failed, size in self._db.execute("SELECT failed, size FROM written ORDER BY position"):
            yield None if failed else self.file.read(offset, size)
            offset += size

    def first_due(self, failed_too: bool) -> int:
        """No row before this position has to run."""
        query = "SELECT position FROM written WHERE failed ORDER BY position LIMIT 1"
        failed = self._db.execute(query).fetchone() if failed_too else None
        return int(failed[0]) if failed else self._next

    def count(self) -> tuple[int, int]:
        """The finished rows, and how many of them failed."""
        return _count(self._db)

    def add(self, row: Row, result: RowResult) -> None:
        body = self.format.render(row, result)
        source = row.files_checksum << 32 | row.record.checksum
        self._buffer.append((row.position, result.error is not None, source, body))
        self._buffer_bytes += len(body)
        if self._buffer_bytes > _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._buffer:
            with self._db:
                self._db.executemany("REPLACE INTO waiting VALUES (?, ?, ?, ?)", self._buffer)
            self._buffer, self._buffer_bytes = [], 0
            self._append_ready_rows()
        if time.monotonic() - self._checkpoint_at > _SYNC_SECONDS:
            self._checkpoint()

    def finish(self) -> None:
        """Bring the file up to date, retried rows included."""
        self.flush()
        self._checkpoint()
        retried = "SELECT 1 FROM waiting WHERE position < ?"
        if self._db.execute(retried, (self._synced,)).fetchone():
            self.file.replace(self._merged())
            self._end = self.file.size
            self._move_to_written(0, self._synced)

    def publish(self, write: Callable[[IO[bytes]], None]) -> None:
        def note(digest: str) -> None:
            with self._db:
                self._db.execute("INSERT INTO published VALUES (?)", (digest,))
            self._checkpoint()

        self._check_published()
        self.file.publish(write, note)

    def recover(self) -> None:
        """Make the file and the journal agree again, wherever the last run stopped."""
        self._check_published()
        if not self.format.header.startswith(self.file.read(0, len(self.format.header))):
            raise JobError(f"{self.file.name} has other columns than this job would write")
        replaced = self._check_written_rows()
        with self._db:
            self._db.execute("DELETE FROM written WHERE position >= ?", (self._next,))
        self._synced = self._next
        if replaced:
            self._move_to_written(0, replaced)
        self.file.seek(0)
        self.file.append(self.format.header)
        # Rows that reached the file but not `written` are written over with the same bytes.
        self.file.seek(self._end)
        self._append_ready_rows()
        self.file.cut(self._end)
        self._checkpoint()

    def close(self) -> None:
        if "_db" in vars(self):
            self._db.close()

    def _check_published(self) -> None:
        """Someone's notes in a workbook must not be written over."""
        query, file = "SELECT 1 FROM published WHERE sha256 = ?", self.file
        if file.is_published and not self._db.execute(query, (digest_of(file.target),)).fetchone():
            raise JobError(f"{file.name} was changed; rename it, and this job will write it anew")

    def _check_written_rows(self) -> int:
        """Walk the file's whole rows. Return how far retried rows are already in it."""
        replaced = 0
        self._pass_intact_rows()
        for position, size, crc, retried in self._written_rows(self._next):
            found = self.file.read(self._end, size)
            intact = len(found) == size and zlib.crc32(found) == crc
            if not intact and retried and self.file.read(self._end, len(retried)) == retried:
                # The last run stopped between replacing the file and noting that here.
                size, replaced = len(retried), position + 1
            elif not intact:
                if self._is_torn(size):
                    break
                raise JobError(
                    f"{self.file.name} was changed at row {position + 1:,} or just before; "
                    "restore it, or name another --results-file"
                )
            self._next, self._end = position + 1, self._end + size
        return replaced

    def _pass_intact_rows(self) -> None:
        """Many at a time, up to the first run of them that needs a closer look."""
        rows = self._db.execute("SELECT size, crc FROM written ORDER BY position")
        while some := rows.fetchmany(_CHECKED_AT_ONCE):
            sizes, crcs = zip(*some, strict=True)
            ends = list(accumulate(sizes, initial=0))
            data = self.file.read(self._end, min(ends[-1], _MOST_CHECKED_BYTES))
            if tuple([zlib.crc32(data[start:end]) for start, end in pairwise(ends)]) != crcs:
                break
            self._next, self._end = self._next + len(some), self._end + ends[-1]
        rows.close()

    def _is_torn(self, size: int) -> bool:
        """Whether the rest of the file is less than a row, and so no loss."""
        rest = self.file.size - self._end
        return rest < size or (
            rest < size + _BUFFER_BYTES and b"\n" not in self.file.read(self._end, rest)
        )

    def _written_rows(self, first: int = 0) -> Iterator[tuple[int, int, int, bytes | None]]:
        yield from self._db.execute(
            "SELECT position, size, crc, body FROM written LEFT JOIN waiting USING (position) "
            "WHERE position >= ? ORDER BY position",
            (first,),
        )

    def _merged(self) -> Iterator[bytes]:
        yield self.format.header
        offset = len(self.format.header)
        for _, size, _, retried in self._written_rows():
            yield self.file.read(offset, size) if retried is None else retried
            offset += size

    def _append_ready_rows(self) -> None:
        while ready := self._ready_rows():
            data = b"".join(ready)
            try:
                self.file.append(
                    printable(data.decode()).encode() if self.file.is_terminal else data
                )
            except OSError:
                with suppress(OSError):
                    self.file.cut(self._end)  # readers never meet half a row
                raise
            self._next += len(ready)
            self._end += len(data)

    def _ready_rows(self) -> list[bytes]:
        ready: list[bytes] = []
        size = 0
        query = "SELECT position, body FROM waiting WHERE position >= ? ORDER BY position"
        for position, body in self._db.execute(query, (self._next,)):
            if position != self._next + len(ready) or size > _BUFFER_BYTES:
                break
            ready.append(body)
            size += len(body)
        return ready

    def _checkpoint(self) -> None:
        if self._synced < self._next:
            self.file.sync()
            self._move_to_written(self._synced, self._next)
            self._synced = self._next
        self._db.execute("PRAGMA wal_checkpoint")  # syncs the journal in turn
        self._checkpoint_at = time.monotonic()

    def _move_to_written(self, start: int, end: int) -> None:
        rows = "FROM waiting WHERE position >= ? AND position < ?"
        with self._db:
            self._db.execute(
                "REPLACE INTO written "
                f"SELECT position, failed, source, length(body), crc32(body) {rows}",
                (start, end),
            )
            self._db.execute(f"DELETE {rows}", (start, end))
