"""The whole input, read and checked once, and kept in a nameless temporary file.

So a fault on the last line shows before any work is done, standard input can be iterated, and
editing the file during a long run changes nothing.
"""

import hashlib
import tempfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

import msgspec

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.records import ENCODER, MAX_COLUMNS, Record, fingerprints_of

_DECODER = msgspec.json.Decoder(Record)
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 128, 1 << 20


class Spool:
    """Iterate it as often as needed, one pass at a time."""

    def __init__(self, records: Iterator[Record], limit: int | None) -> None:
        self.rows = 0
        self.columns: dict[str, None] = {}  # an ordered set
        self._digest = hashlib.sha256()
        try:
            self._file: IO[bytes] = tempfile.TemporaryFile(buffering=1 << 16)  # noqa: SIM115
            wanted, count = islice(records, limit), 1
            while some := list(islice(wanted, count)):
                fitting = _BYTES_AT_ONCE * len(some) // self._add(some)
                count = max(min(2 * count, fitting, _ROWS_AT_ONCE), 1)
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

    def _add(self, records: list[Record]) -> int:
        """Many at once, since a resume of a million rows waits for this. Returns their size."""
        try:
            lines = ENCODER.encode_lines(records)
        except UnicodeEncodeError:
            lines = ENCODER.encode_lines(records := list(map(_encodable, records)))
        self.columns.update(dict.fromkeys(chain.from_iterable(each.fields for each in records)))
        if len(self.columns) > MAX_COLUMNS:
            excess = next(islice(self.columns, MAX_COLUMNS, None))
            place = next(each.place for each in records if excess in each.fields)
            raise JobError(f"{place}: the input has over {MAX_COLUMNS:,} columns")
        self._digest.update(fingerprints_of(records))
        self._file.write(lines)
        self.rows += len(records)
        return len(lines)


def _encodable(record: Record) -> Record:
    try:
        ENCODER.encode(record)
    except UnicodeEncodeError:
        return Record(record.line, {}, "the row holds half a character", record.file)
    return record
