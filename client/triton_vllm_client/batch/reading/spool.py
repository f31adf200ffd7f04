"""The whole input, read and checked once, and kept in a nameless temporary file.

So a fault on the last line shows before any work is done, standard input can be iterated, and
editing the file during a long run changes nothing.
"""

import hashlib
import io
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Final

import msgspec

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.json_lines import read_json_lines
from triton_vllm_client.batch.reading.lines import read_lines
from triton_vllm_client.batch.reading.parquet import read_parquet
from triton_vllm_client.batch.reading.records import MAX_COLUMNS, Record
from triton_vllm_client.batch.reading.tables import read_table, table_format

STANDARD_INPUT: Final = "-"
_FORMATS: Final = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
}
_ENCODER = msgspec.json.Encoder(enc_hook=str)
_DECODER = msgspec.json.Decoder(Record)


@dataclass(frozen=True)
class Source:
    path: str
    format: str | None = None
    encoding: str | None = None

    @property
    def name(self) -> str:
        return "standard input" if self.path == STANDARD_INPUT else self.path

    def records(
        self, why_unfit: Callable[[Sequence[str]], str | None], note: Callable[[str], None]
    ) -> Iterator[Record]:
        def named_note(text: str) -> None:
            note(f"{self.name}: {text}")

        kind = self.format or _FORMATS.get(Path(self.path).suffix.lower(), "text")
        try:
            with self._open() as file:
                if file.isatty():
                    note("Type the input, and end it with Ctrl-D.")
                lines = read_lines(file, self.encoding, named_note)
                if kind == "parquet":
                    yield from read_parquet(file)
                elif kind == "jsonl":
                    yield from read_json_lines(lines)
                elif kind == "text":
                    if not self.format:
                        lines = _noting_other_formats(lines, why_unfit, named_note)
                    yield from _read_text(lines, named_note)
                else:
                    separator = "\t" if kind == "tsv" else ","
                    yield from read_table(lines, separator, why_unfit, named_note)
        except OSError as error:
            raise JobError(
                f"cannot read {self.name}: {error.strerror or error}; "
                "name the input with --input-prompts FILE, or ask one --prompt"
            ) from error
        except JobError as error:
            raise JobError(f"{self.name}: {error}") from error

    def _open(self) -> io.BufferedReader:
        if self.path == STANDARD_INPUT:
            return open(sys.stdin.fileno(), "rb", closefd=False)
        return open(self.path, "rb")


def _noting_other_formats(
    lines: Iterator[str],
    why_unfit: Callable[[Sequence[str]], str | None],
    note: Callable[[str], None],
) -> Iterator[str]:
    for line in lines:
        yield line
        if start := line.lstrip()[:10_000]:
            if kind := "jsonl" if start.startswith('{"') else table_format(start, why_unfit):
                note(f"each whole line is a prompt; if this is data, pass --input-format {kind}")
            break
    yield from lines


def _read_text(lines: Iterator[str], note: Callable[[str], None]) -> Iterator[Record]:
    noted = False
    for number, line in enumerate(lines, 1):
        if line.strip():
            prompt = line.removesuffix("\n")
            if prompt[-1].isspace() and not noted:
                note(f"line {number} ends in a space, which is sent and can change the answer")
                noted = True
            yield Record(number, {"prompt": prompt})


class Spool:
    """Iterate it as often as needed, one pass at a time."""

    def __init__(self, records: Iterator[Record], limit: int | None) -> None:
        self.rows = 0
        self.columns: dict[str, None] = {}  # an ordered set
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
        self._file.seek(0)
        return map(_DECODER.decode, self._file)

    def close(self) -> None:
        self._file.close()

    def digest(self, rows: int) -> str:
        """A fingerprint of the first rows as they were understood, not as they were saved."""
        digest = hashlib.sha256()
        for record in islice(self, rows):
            digest.update(fingerprint(record))
        return digest.hexdigest()

    def _add(self, record: Record) -> None:
        try:
            line = _ENCODER.encode(record)
            self.columns.update(dict.fromkeys(record.fields))
        except UnicodeEncodeError:
            line = _ENCODER.encode(Record(record.line, {}, "the row holds half a character"))
        if len(self.columns) > MAX_COLUMNS:
            raise JobError(f"line {record.line}: the input has over {MAX_COLUMNS:,} columns")
        self._file.write(line + b"\n")
        self.rows += 1


def fingerprint(record: Record) -> bytes:
    return _ENCODER.encode((record.fields, record.fault is None))
