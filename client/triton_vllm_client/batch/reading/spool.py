"""The whole input, read and checked once, and kept in a nameless temporary file.

So a fault on the last line shows before any work is done, standard input can be iterated, and
editing the file during a long run changes nothing.
"""

import hashlib
import tempfile
from collections.abc import Iterator
from itertools import islice
from typing import IO

import msgspec

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.records import ENCODER, MAX_COLUMNS, Record

_DECODER = msgspec.json.Decoder(Record)


class Spool:
    """Iterate it as often as needed, one pass at a time."""

    def __init__(self, records: Iterator[Record], limit: int | None) -> None:
        self.rows = 0
        self.columns: dict[str, None] = {}  # an ordered set
        self._digest = hashlib.sha256()
        try:
            self._file: IO[bytes] = tempfile.TemporaryFile(buffering=1 << 16)  # noqa: SIM115
            for record in islice(records, limit):
                self._add(record)
            self._file.flush()
            self.limited = self.rows == limit
        except OSError as error:
            raise JobError(
                f"cannot copy the input to the temporary folder: {error.strerror}; "
                "set TMPDIR to a folder with room"
            ) from error

    def __iter__(self) -> Iterator[Record]:
        return self.after(0)

    def after(self, skipped: int) -> Iterator[Record]:
        self._file.seek(0)
        return map(_DECODER.decode, islice(self._file, skipped, None))

    def close(self) -> None:
        self._file.close()

    def digest(self, rows: int) -> str:
        """A fingerprint of the first rows as they were understood, not as they were saved."""
        if rows == self.rows:
            return self._digest.hexdigest()
        digest = hashlib.sha256()
        for record in islice(self, rows):
            digest.update(record.fingerprint)
        return digest.hexdigest()

    def _add(self, record: Record) -> None:
        try:
            line = ENCODER.encode(record)
        except UnicodeEncodeError:
            record = Record(record.line, {}, "the row holds half a character", record.file)
            line = ENCODER.encode(record)
        if not record.fields.keys() <= self.columns.keys():
            self.columns.update(dict.fromkeys(record.fields))
            if len(self.columns) > MAX_COLUMNS:
                raise JobError(f"{record.place}: the input has over {MAX_COLUMNS:,} columns")
        self._digest.update(record.fingerprint)
        self._file.write(line + b"\n")
        self.rows += 1
