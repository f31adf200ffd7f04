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
from collections.abc import Iterator
from contextlib import suppress
from typing import Final, NamedTuple

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.terminal import printable
from triton_vllm_client.batch.writing.results_file import LEDGER_SUFFIX, ResultsFile

_SYNC_SECONDS: Final = 5.0
_HELD_BYTES: Final = 1 << 18
_SET_UP: Final = """
    PRAGMA locking_mode = EXCLUSIVE;  -- so WAL needs no shared memory, which NFS lacks
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA cache_size = -512;
    CREATE TABLE IF NOT EXISTS waiting (position INTEGER PRIMARY KEY, failed, source, body);
    CREATE TABLE IF NOT EXISTS written (position INTEGER PRIMARY KEY, failed, source, size, crc);
"""


class Entry(NamedTuple):
    failed: bool
    source: int  # a checksum of the input row


class Ledger:
    def __init__(self, file: ResultsFile, header: bytes) -> None:
        self._file = file
        self._header = header
        # SQLite keeps a database without a name in a temporary file.
        self._db = sqlite3.connect(file.beside(LEDGER_SUFFIX) if file.resumable else "")
        self._db.executescript(_SET_UP)
        self._db.create_function("crc32", 1, zlib.crc32)
        self._held: list[tuple[int, bool, int, bytes]] = []
        self._held_bytes = 0
        self._settled = 0  # rows in `written`
        self._next = 0  # rows in the file
        self._end = len(header)  # bytes in the file
        self._synced_at = time.monotonic()

    @classmethod
    def start(cls, file: ResultsFile, header: bytes) -> "Ledger":
        """Forget any earlier job."""
        if file.resumable:
            for suffix in ("-wal", "-journal", ""):
                file.beside(LEDGER_SUFFIX + suffix).unlink(missing_ok=True)
            # It holds answers, so it is as private as the results.
            mode = stat.S_IMODE(os.stat(file.path).st_mode)
            file.beside(LEDGER_SUFFIX).touch(mode)
        return cls(file, header)

    def entry(self, position: int) -> Entry | None:
        """How a row ended, or None if it has not."""
        for table in ("waiting", "written"):
            query = f"SELECT failed, source FROM {table} WHERE position = ?"
            if found := self._db.execute(query, (position,)).fetchone():
                return Entry(*found)
        return None

    def count(self) -> tuple[int, int]:
        """The finished rows, and how many of them failed."""
        finished, failed = self._db.execute(
            "SELECT count(*), total(failed) FROM (SELECT failed FROM waiting UNION ALL "
            "SELECT failed FROM written WHERE position NOT IN (SELECT position FROM waiting))"
        ).fetchone()
        return finished, int(failed)

    def add(self, position: int, entry: Entry, body: bytes) -> None:
        self._held.append((position, *entry, body))
        self._held_bytes += len(body)
        if self._held_bytes > _HELD_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._held:
            with self._db:
                self._db.executemany("REPLACE INTO waiting VALUES (?, ?, ?, ?)", self._held)
            self._held, self._held_bytes = [], 0
            self._append_ready_rows()
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self._settle()

    def finish(self) -> None:
        """Bring the file up to date, retried rows included."""
        self.flush()
        self._settle()
        retried = "SELECT 1 FROM waiting WHERE position < ?"
        if self._db.execute(retried, (self._settled,)).fetchone():
            self._file.replace(self._merged())
            self._end = self._file.size
            self._move_to_written(0, self._settled)

    def recover(self) -> None:
        """Make the file and the ledger agree again, wherever the last run stopped."""
        if not self._header.startswith(self._file.read(0, len(self._header))):
            raise JobError(f"{self._file.name} has other columns than this job would write")
        replaced = self._check_written_rows()
        with self._db:
            self._db.execute("DELETE FROM written WHERE position >= ?", (self._next,))
        self._settled = self._next
        if replaced:
            self._move_to_written(0, replaced)
        self._file.seek(0)
        self._file.append(self._header)
        # Rows that reached the file but not `written` are written over with the same bytes.
        self._file.seek(self._end)
        self._append_ready_rows()
        self._file.cut(self._end)
        self._settle()

    def close(self) -> None:
        self._db.close()

    def _check_written_rows(self) -> int:
        """Walk the file's whole rows. Return how far retried rows are already in it."""
        replaced = 0
        for position, size, crc, retried in self._written_rows():
            found = self._file.read(self._end, size)
            intact = len(found) == size and zlib.crc32(found) == crc
            if not intact and retried and self._file.read(self._end, len(retried)) == retried:
                # The last run stopped between replacing the file and noting that here.
                size, replaced = len(retried), position + 1
            elif not intact:
                if self._is_torn(size):
                    break
                raise JobError(
                    f"{self._file.name} was changed at row {position + 1:,} or just before; "
                    "restore it, or start afresh without --resume and --retry-failed"
                )
            self._next, self._end = position + 1, self._end + size
        return replaced

    def _is_torn(self, size: int) -> bool:
        """Whether the rest of the file is less than a row, and so no loss."""
        rest = self._file.size - self._end
        return rest < size or (
            rest < size + _HELD_BYTES and b"\n" not in self._file.read(self._end, rest)
        )

    def _written_rows(self) -> Iterator[tuple[int, int, int, bytes | None]]:
        yield from self._db.execute(
            "SELECT position, size, crc, body FROM written LEFT JOIN waiting USING (position) "
            "ORDER BY position"
        )

    def _merged(self) -> Iterator[bytes]:
        yield self._header
        offset = len(self._header)
        for _, size, _, retried in self._written_rows():
            yield self._file.read(offset, size) if retried is None else retried
            offset += size

    def _append_ready_rows(self) -> None:
        while ready := self._ready_rows():
            data = b"".join(ready)
            try:
                self._file.append(
                    printable(data.decode()).encode() if self._file.is_terminal else data
                )
            except OSError:
                with suppress(OSError):
                    self._file.cut(self._end)  # readers never meet half a row
                raise
            self._next += len(ready)
            self._end += len(data)

    def _ready_rows(self) -> list[bytes]:
        ready: list[bytes] = []
        size = 0
        query = "SELECT position, body FROM waiting WHERE position >= ? ORDER BY position"
        for position, body in self._db.execute(query, (self._next,)):
            if position != self._next + len(ready) or size > _HELD_BYTES:
                break
            ready.append(body)
            size += len(body)
        return ready

    def _settle(self) -> None:
        if self._settled < self._next:
            self._file.sync()
            self._move_to_written(self._settled, self._next)
            self._settled = self._next
        self._db.execute("PRAGMA wal_checkpoint")  # syncs the ledger in turn
        self._synced_at = time.monotonic()

    def _move_to_written(self, start: int, end: int) -> None:
        rows = "FROM waiting WHERE position >= ? AND position < ?"
        with self._db:
            self._db.execute(
                "REPLACE INTO written "
                f"SELECT position, failed, source, length(body), crc32(body) {rows}",
                (start, end),
            )
            self._db.execute(f"DELETE {rows}", (start, end))
