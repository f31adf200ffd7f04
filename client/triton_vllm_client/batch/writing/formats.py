"""A finished row as bytes, in each format that can be appended to."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Protocol

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.records import as_text
from triton_vllm_client.batch.rows import Row, RowResult
from triton_vllm_client.batch.settings import JobSettings
from triton_vllm_client.batch.writing.columns import Columns
from triton_vllm_protocol.openai_batch import error_line, json_line, response_line

SEPARATOR: Final = "\n\n=========\n\n"
FORMULA = re.compile(r"[\t\r]|[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_BY_SUFFIX: Final = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv"}
_BINARY_BY_SUFFIX: Final = {".parquet": "parquet", ".pq": "parquet", ".xlsx": "xlsx"}
_OTHER_TEXT = re.compile(r"\.(json|tsv|tab|xml|html?|ya?ml|toml)")
_OTHER_BINARY = re.compile(
    r"\.(xls[mb]?|ods|numbers|docx?|pdf|arrow|feather|orc|avro|np[yz]|h5|hdf5|pkl"
    r"|pickle|pt|safetensors|db|sqlite3?|duckdb|gz|tgz|bz2|xz|zstd?|lz4|zip|7z|tar)"
)
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


class ResultsFormat(Protocol):
    header: bytes

    def render(self, row: Row, result: RowResult) -> bytes: ...
    def answer_in(self, body: bytes, row: Row, prompt: str) -> str:
        """The first answer of a row that succeeded, from what `render` made of it."""


def format_of(path: str, named: str | None) -> str:
    """`named` wins, but no file gets a name that promises what is not in it."""
    suffix = Path(path).suffix.lower()
    kind = named or (_BY_SUFFIX | _BINARY_BY_SUFFIX).get(suffix, "text")
    if (
        _OTHER_BINARY.fullmatch(suffix)
        or (_OTHER_TEXT.fullmatch(suffix) and not named)
        or _BINARY_BY_SUFFIX.get(suffix, kind) != kind
    ):
        what = f"{named} into {suffix} files" if named else f"{suffix} files"
        raise JobError(
            f"cannot write {what}; end --results-file in .txt, .parquet, .xlsx, .jsonl or .csv"
        )
    return kind


def row_format(kind: str, settings: JobSettings, columns: list[str]) -> ResultsFormat:
    if settings.batch_lines and kind in ("text", "jsonl"):
        return BatchOutputFormat()
    return FORMATS[kind](settings, columns)


@dataclass
class TextFormat:
    settings: JobSettings
    header: bytes = b""

    def label(self, row: Row) -> str:
        return f"[{row.adapter or 'base model'}]\n" if self.settings.compares else ""

    def render(self, row: Row, result: RowResult) -> bytes:
        settings, lead = self.settings, self.label(row)
        if not settings.exclude_inputs_in_outputs:
            continues = not (settings.chat or settings.task.call or result.is_reply)
            lead += result.prompt + ("" if continues else "\n")
        return "".join(lead + text + SEPARATOR for text in answer_texts(result)).encode()

    def answer_in(self, body: bytes, row: Row, prompt: str) -> str:
        lead = self.label(row) + prompt * (not self.settings.exclude_inputs_in_outputs)
        return body.decode().removeprefix(lead).partition(SEPARATOR)[0]


def answer_texts(result: RowResult) -> list[str]:
    if result.error:
        return [""]
    if result.outputs:  # the first is the answer, and the others say more about it
        return [as_text(next(iter(result.outputs.values())))]
    return [choice.text for choice in result.choices]


class JsonLinesFormat:
    header = b""

    def __init__(self, settings: JobSettings, columns: list[str]) -> None:
        self._columns = Columns(settings, columns)

    def render(self, row: Row, result: RowResult) -> bytes:
        return json_line(self._columns.nested(row, result))

    def answer_in(self, body: bytes, row: Row, prompt: str) -> str:
        return as_text(json.loads(body)[self._columns.answer])


class CsvFormat:
    def __init__(self, settings: JobSettings, columns: list[str]) -> None:
        self._columns = Columns(settings, columns)
        self.header = csv_header(self._columns.names)

    def render(self, row: Row, result: RowResult) -> bytes:
        return csv_line(self._columns.flat(self._columns.nested(row, result)))

    def answer_in(self, body: bytes, row: Row, prompt: str) -> str:
        csv.field_size_limit(max(csv.field_size_limit(), len(body)))
        [cells] = csv.reader(io.StringIO(body.decode(), newline=""))
        cell = cells[self._columns.names.index(self._columns.answer)]
        return cell[1:] if safe_cell(cell[1:]) == cell else cell


class BatchOutputFormat:
    header = b""

    def render(self, row: Row, result: RowResult) -> bytes:
        custom_id = row.record.fields.get("custom_id")
        if reply := result.outputs:
            return response_line(str(custom_id), reply["status"], bytes(reply["body"]))
        return error_line(custom_id, result.error_code.lower(), result.error or "")

    def answer_in(self, body: bytes, row: Row, prompt: str) -> str:
        return body.decode()


FORMATS: Final[dict[str, Callable[[JobSettings, list[str]], ResultsFormat]]] = {
    "text": lambda settings, _: TextFormat(settings),
    "jsonl": JsonLinesFormat,
    "csv": CsvFormat,
}


def csv_header(names: Iterable[str]) -> bytes:
    """Without a byte-order mark, Excel reads UTF-8 as the local code page."""
    return "\ufeff".encode() + csv_line(names)


def csv_line(values: Iterable[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(safe_cell, values))
    return line.getvalue().encode()


def safe_cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    text = as_text(value)
    return "'" + text if FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
