"""Opening one input file, unpacking it, and handing it to the reader of its format."""

import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath
from typing import IO, Final, cast

from triton_vllm_client.batch.errors import JobError, needs_extra
from triton_vllm_client.batch.reading.json_rows import read_json
from triton_vllm_client.batch.reading.lines import read_text, split_lines
from triton_vllm_client.batch.reading.parquet import read_parquet
from triton_vllm_client.batch.reading.records import ColumnCheck, Note, Reading, Record
from triton_vllm_client.batch.reading.tables import read_table, table_format
from triton_vllm_client.batch.reading.workbook import read_workbook

STANDARD_INPUT: Final = "-"
_FORMATS: Final = {
    ".txt": "text",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
}
_BINARY_READERS: Final = {"parquet": read_parquet, "xlsx": read_workbook}
_PACKED: Final = (".gz", ".zst", ".zstd")
_GZIP: Final = b"\x1f\x8b"
_ZSTANDARD: Final = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with the second


def input_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def format_by_name(path: str) -> str | None:
    name = PurePath(path.lower())
    return _FORMATS.get(PurePath(name.stem).suffix if name.suffix in _PACKED else name.suffix)


def read_records(path: str, reading: Reading) -> Iterator[Record]:
    name, piped = input_name(path), path == STANDARD_INPUT
    kind = reading.format or format_by_name(path) or "text"
    named = replace(reading, note=lambda text: reading.note(f"{name}: {text}"))
    try:
        with open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped) as packed:
            if packed.isatty():
                reading.note("Type the input, and end it with Ctrl-D.")
            elif kind in _BINARY_READERS and not packed.seekable():
                raise JobError(f"{kind} cannot be read from a pipe; name the file")
            with _unpacked(packed) as file:
                yield from _read(file, kind, named)
    except OSError as error:
        raise JobError(
            f"cannot read {name}: {error.strerror or error}; "
            "name the input with --input-prompts FILE, or ask one --prompt"
        ) from error
    except JobError as error:
        raise JobError(f"{name}: {error}") from error


@contextmanager
def _unpacked(file: io.BufferedReader) -> Iterator[IO[bytes]]:
    """By the content, since browsers unpack a download and leave its name."""
    start = b"" if file.isatty() else file.peek(4)
    faults: tuple[type[Exception], ...] = ()
    unpacked: io.BufferedIOBase = file
    if start.startswith(_GZIP):
        unpacked, faults = gzip.GzipFile(fileobj=file), (EOFError, gzip.BadGzipFile, zlib.error)
    elif start.startswith(_ZSTANDARD):
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            with needs_extra("zstd", "Zstandard"):
                from backports import zstd
        # As `zstd --long=31` writes it.
        longest_window = {int(zstd.DecompressionParameter.window_log_max): 31}
        unpacked, faults = zstd.ZstdFile(file, options=longest_window), (EOFError, zstd.ZstdError)
    try:
        yield cast(IO[bytes], unpacked)
    except faults as error:
        raise JobError(f"the compressed file is cut short or damaged: {error}") from error


def _read(file: IO[bytes], kind: str, reading: Reading) -> Iterator[Record]:
    check, note = reading.check, reading.note
    if reading.sheet is not None and kind != "xlsx":
        raise JobError(f"--sheet is for workbooks, and this is read as {kind}")
    if kind in _BINARY_READERS:
        return _BINARY_READERS[kind](file, reading)
    blocks = read_text(file, reading.encoding, note)
    if kind == "jsonl":
        return read_json(blocks)
    lines = split_lines(blocks)
    if kind == "text":
        return _read_prompts(lines if reading.format else _hinting(lines, check, note), note)
    return read_table(lines, "\t" if kind == "tsv" else ",", check, note)


def _hinting(lines: Iterator[str], check: ColumnCheck, note: Note) -> Iterator[str]:
    """Pass the lines on, with a note if the first looks like another format's."""
    for line in lines:
        yield line
        if start := line.lstrip()[:10_000]:
            if kind := "jsonl" if start.startswith('{"') else table_format(start, check):
                note(f"each whole line is a prompt; if this is data, pass --input-format {kind}")
            break
    yield from lines


def _read_prompts(lines: Iterator[str], note: Note) -> Iterator[Record]:
    noted = False
    for number, line in enumerate(lines, 1):
        if line.strip():
            prompt = line.removesuffix("\n")
            if prompt[-1].isspace() and not noted:
                note(f"line {number} ends in a space, which is sent and can change the answer")
                noted = True
            yield Record(number, {"prompt": prompt})
