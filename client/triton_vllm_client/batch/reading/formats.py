"""Opening the input, and reading it as text, JSON Lines, a table or Parquet."""

import json
import sys
from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Final

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.lines import read_lines
from triton_vllm_client.batch.reading.records import ColumnCheck, Note, Record
from triton_vllm_client.batch.reading.tables import read_table, table_format
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import MAX_JSON_DEPTH, brief, check_json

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
# Python writes NaN for a missing number, and Infinity, which JSON can hold only as text.
_DECODER = json.JSONDecoder(parse_constant=lambda word: None if word == "NaN" else word)


def input_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def read_records(
    path: str, named_format: str | None, encoding: str | None, check: ColumnCheck, say: Note
) -> Iterator[Record]:
    def note(text: str) -> None:
        say(f"{input_name(path)}: {text}")

    kind = named_format or _FORMATS.get(Path(path).suffix.lower(), "text")
    piped = path == STANDARD_INPUT
    try:
        with open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped) as file:
            if file.isatty():
                say("Type the input, and end it with Ctrl-D.")
            lines = read_lines(file, encoding, note)
            if kind == "parquet":
                yield from _read_parquet(file)
            elif kind == "jsonl":
                yield from _read_json_lines(lines)
            elif kind == "text":
                yield from _read_text(lines if named_format else _hinting(lines, check, note), note)
            else:
                yield from read_table(lines, "\t" if kind == "tsv" else ",", check, note)
    except OSError as error:
        raise JobError(
            f"cannot read {input_name(path)}: {error.strerror or error}; "
            "name the input with --input-prompts FILE, or ask one --prompt"
        ) from error
    except JobError as error:
        raise JobError(f"{input_name(path)}: {error}") from error


def _hinting(lines: Iterator[str], check: ColumnCheck, note: Note) -> Iterator[str]:
    """Pass the lines on, with a note if the first looks like another format's."""
    for line in lines:
        yield line
        if start := line.lstrip()[:10_000]:
            if kind := "jsonl" if start.startswith('{"') else table_format(start, check):
                note(f"each whole line is a prompt; if this is data, pass --input-format {kind}")
            break
    yield from lines


def _read_text(lines: Iterator[str], note: Note) -> Iterator[Record]:
    noted = False
    for number, line in enumerate(lines, 1):
        if line.strip():
            prompt = line.removesuffix("\n")
            if prompt[-1].isspace() and not noted:
                note(f"line {number} ends in a space, which is sent and can change the answer")
                noted = True
            yield Record(number, {"prompt": prompt})


def _read_json_lines(lines: Iterator[str]) -> Iterator[Record]:
    first = True
    for number, line in enumerate(lines, 1):
        if not (text := line.strip()):
            continue
        if first and (text.startswith("[") or text == "{"):
            convert = "jq -c '.[]'" if text.startswith("[") else "jq -c ."
            raise JobError(
                f"line {number}: this is JSON, but not one object a line; convert it with {convert}"
            )
        first = False
        yield _json_record(number, text)


def _json_record(number: int, text: str) -> Record:
    try:
        value = _DECODER.decode(text)
        check_json("the row", value)
    except json.JSONDecodeError as error:
        return Record(number, {}, f"not valid JSON: {error.msg} at column {error.colno}")
    except RecursionError:
        return Record(number, {}, f"the row nests deeper than {MAX_JSON_DEPTH} levels")
    except InvalidArgumentError as error:
        return Record(number, {}, error.message)
    except ValueError:
        return Record(number, {}, "a number is too long")
    if isinstance(value, str):
        return Record(number, {"prompt": value})
    if isinstance(value, dict):
        return Record(number, value)
    return Record(number, {}, f"a row must be a JSON object, not {brief(value)}")


def _read_parquet(file: BinaryIO) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise JobError("Parquet needs pyarrow: pip install pyarrow") from None
    if not file.seekable():
        raise JobError("Parquet cannot be read from a pipe; name the file")
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(batch_size=256, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(number, {name: _as_json(value) for name, value in row.items()})
    except (pyarrow.ArrowException, ValueError) as error:
        raise JobError(f"not readable as Parquet: {error}") from error


def _as_json(value: Any) -> Any:
    """Binary cells become data URLs, which is how every format holds a picture."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # Hugging Face's pictures
        value = value["bytes"] or value["path"]
    if isinstance(value, bytes):
        return "data:application/octet-stream;base64," + b64encode(value).decode()
    return value
