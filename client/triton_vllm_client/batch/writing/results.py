"""The results of one job: starting them, or taking up those of an earlier run."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.outcome import Outcome
from triton_vllm_client.batch.rows import Row
from triton_vllm_client.batch.writing.formats import Format
from triton_vllm_client.batch.writing.ledger import Entry, Ledger
from triton_vllm_client.batch.writing.record import JobRecord, write_record
from triton_vllm_client.batch.writing.results_file import (
    LEDGER_SUFFIX,
    RECORD_SUFFIX,
    ResultsFile,
)

_DAMAGED: Final = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


class Results:
    """The file does not change before `start` or `take_up`. Storage faults become `JobError`."""

    def __init__(self, file: ResultsFile, format_name: str, format: Format) -> None:
        self.file = file
        self.format_name = format_name
        self.ledger: Ledger | None = None
        self._format = format
        self._broken = False

    def start(self, record: JobRecord) -> None:
        # In this order, a kill leaves an empty file, which any run may start on.
        with self._storage():
            self.file.cut(0)
            if self.file.resumable:
                self.file.beside(RECORD_SUFFIX).unlink(missing_ok=True)
            self.ledger = Ledger.start(self.file, self._format.header)
            self.note(record)
            self.file.append(self._format.header)

    def inspect(self) -> Ledger:
        """Open the earlier run's ledger, to check the job against it."""
        path = self.file.beside(LEDGER_SUFFIX)
        if not path.is_file() or not path.stat().st_size:
            raise JobError(f"{self.file.name}{LEDGER_SUFFIX} is missing; the job cannot go on")
        with self._storage():
            self.ledger = Ledger(self.file, self._format.header)
        return self.ledger

    def take_up(self) -> None:
        assert self.ledger
        with self._storage():
            self.ledger.recover()

    def note(self, record: JobRecord) -> None:
        if self.file.resumable:
            with self._storage():
                write_record(self.file.beside(RECORD_SUFFIX), record)

    def add(self, row: Row, outcome: Outcome) -> None:
        assert self.ledger
        entry = Entry(outcome.error is not None, row.source_checksum)
        with self._storage():
            self.ledger.add(row.position, entry, self._format.render(row, outcome))

    def flush(self) -> None:
        assert self.ledger
        with self._storage():
            self.ledger.flush()

    def count(self) -> tuple[int, int]:
        """The rows that are saved, and how many of them failed."""
        assert self.ledger
        with self._storage():
            return self.ledger.count()

    def finish(self) -> None:
        if self.ledger and not self._broken:
            with self._storage():
                self.ledger.finish()

    def close(self) -> None:
        if self.ledger:
            self.ledger.close()

    @contextmanager
    def _storage(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self._broken = True
            if isinstance(error, BrokenPipeError):
                raise
            if getattr(error, "sqlite_errorname", None) in _DAMAGED:
                raise JobError(f"{self.file.name}{LEDGER_SUFFIX} is damaged: {error}") from error
            cause = getattr(error, "strerror", None) or error
            raise JobError(
                f"cannot write {self.file.name} or the record beside it: {cause}; "
                "check the disk's free space and the folder's permissions"
            ) from error
