"""A finished row as bytes, in each results format."""

import csv
import io
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Protocol

import msgspec

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.records import find_column
from triton_vllm_client.batch.requests import ROW_PARAMETERS
from triton_vllm_client.batch.rows import Row, RowResult
from triton_vllm_client.batch.settings import JobSettings

SEPARATOR: Final = "\n\n=========\n\n"
_BY_SUFFIX: Final = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv"}
_OTHER_TEXT = re.compile(r"\.(json|tsv|tab|xml|html?|ya?ml|toml)")
_BINARY = re.compile(
    r"\.(xls[xmb]?|ods|numbers|docx?|pdf|parquet|pq|arrow|feather|orc|avro|np[yz]|h5|hdf5|pkl"
    r"|pickle|pt|safetensors|db|sqlite3?|duckdb|gz|tgz|bz2|xz|zstd?|lz4|zip|7z|tar)"
)
_DETAILED: Final = frozenset({"logprobs", "logprob_token_ids", "prompt_logprobs"})
_USAGE: Final = ("prompt_tokens", "completion_tokens", "total_tokens")
# Legal in JSON, but line ends to some readers and commands to some terminals.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029]")
_FORMULA = re.compile(r"[\t\r]|[\s\0]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


class ResultsFormat(Protocol):
    header: bytes

    def render(self, row: Row, result: RowResult) -> bytes: ...


def format_of(path: str, named: str | None) -> str:
    """`named` wins, but no file gets a name that promises what is not in it."""
    suffix = Path(path).suffix.lower()
    if _BINARY.fullmatch(suffix) or (_OTHER_TEXT.fullmatch(suffix) and not named):
        raise JobError(f"cannot write {suffix} files; end --results-file in .txt, .jsonl or .csv")
    return named or _BY_SUFFIX.get(suffix, "text")


@dataclass
class TextFormat:
    settings: JobSettings
    header: bytes = b""

    def label(self, row: Row) -> str:
        return f"[{row.adapter or 'base model'}]\n" if self.settings.compares else ""

    def render(self, row: Row, result: RowResult) -> bytes:
        settings, lead = self.settings, self.label(row)
        if not settings.exclude_inputs_in_outputs:
            continues = not (settings.chat or settings.embed or result.is_reply)
            lead += result.prompt + ("" if continues else "\n")
        return "".join(lead + text + SEPARATOR for text in answer_texts(result)).encode()


def answer_texts(result: RowResult) -> list[str]:
    if result.error:
        return [""]
    if result.embedding is not None:
        return [_json(result.embedding)]
    return [choice.text for choice in result.choices]


class _Columns:
    """A row's own fields, then the input's columns under names that are free."""

    def __init__(self, settings: JobSettings, columns: list[str], own: Iterable[str]) -> None:
        self._settings = settings
        self._carried: dict[str, str] = {}
        shown = {find_column(columns, "id")}
        if not settings.template:
            shown.add(find_column(columns, "prompt"))
        self._picture_column = find_column(columns, settings.image_column)
        reserved, taken = set(own), {*own, *columns}
        for column in columns:
            if column not in shown:
                name = column
                while name in (reserved if name == column else taken):
                    name = "input_" + name
                taken.add(name)
                self._carried[column] = name

    def _head(self, row: Row, result: RowResult) -> dict[str, Any]:
        fields: dict[str, Any] = {"id": row.id}
        if self._settings.iterations > 1:
            fields["iteration"] = row.iteration
        if self._settings.compares:
            fields["lora_name"] = row.adapter or None
        first = result.choices[0] if result.choices else None
        fields["prompt"] = result.prompt
        fields["text"] = first.text if first else None
        fields["finish_reason"] = first.finish_reason if first else None
        return fields

    def _tail(self, row: Row) -> dict[str, Any]:
        return {
            self._carried[column]: value
            for column, value in row.record.fields.items()
            if column in self._carried
            and not (column == self._picture_column and _holds_a_picture(value))
        }


def _own_names(settings: JobSettings, columns: list[str]) -> list[str]:
    sampling = settings.sampling_parameters
    detailed = sampling.get("n", 1) > 1 or _DETAILED & sampling.keys()
    wanted = {
        "id": True,
        "iteration": settings.iterations > 1,
        "lora_name": settings.compares,
        "prompt": True,
        "text": True,
        "finish_reason": True,
        "embedding": settings.embed,
        "choices": detailed or find_column(columns, ROW_PARAMETERS),
        "error": True,
    }
    return [name for name in wanted if wanted[name]]


def _holds_a_picture(value: Any) -> bool:
    pictures = value if isinstance(value, list) else [value]
    return any(isinstance(each, str) and each.startswith("data:") for each in pictures)


def _choices(result: RowResult) -> list[dict[str, Any]] | None:
    """Every choice in full, where the first one's text does not say it all."""
    scored = result.prompt_logprobs or any(choice.logprobs for choice in result.choices)
    if len(result.choices) < 2 and not scored:
        return None
    return [
        {
            "text": choice.text,
            "finish_reason": choice.finish_reason,
            "token_ids": choice.token_ids,
            "cumulative_logprob": choice.cumulative_logprob,
            "logprobs": choice.logprobs or None,
            "prompt_logprobs": result.prompt_logprobs,
        }
        for choice in result.choices
    ]


def _usage(result: RowResult) -> dict[str, int]:
    return {name: getattr(result.usage, name) for name in _USAGE}


class JsonLinesFormat(_Columns):
    header = b""

    def __init__(self, settings: JobSettings, columns: list[str]) -> None:
        own = [*_own_names(settings, columns), "usage"]
        super().__init__(settings, columns, [*own, "answer"] if settings.json_schema else own)

    def render(self, row: Row, result: RowResult) -> bytes:
        fields = self._head(row, result)
        if self._settings.json_schema:
            fields["answer"] = result.answer
        if self._settings.embed:
            fields["embedding"] = result.embedding
        if choices := _choices(result):
            fields["choices"] = choices
        fields["usage"] = _usage(result)
        fields["error"] = result.error
        line = _json(fields | self._tail(row))
        return (_UNSAFE_IN_JSON.sub(lambda m: f"\\u{ord(m[0]):04x}", line) + "\n").encode()


class CsvFormat(_Columns):
    def __init__(self, settings: JobSettings, columns: list[str]) -> None:
        self._properties = list((settings.json_schema or {}).get("properties", ()))
        own = _own_names(settings, columns)
        own[-1:-1] = _USAGE
        after_text = own.index("text") + 1
        own[after_text:after_text] = [f"answer.{name}" for name in self._properties]
        super().__init__(settings, columns, own)
        self._names = [*own, *self._carried.values()]
        self._buffer = io.StringIO()
        self._writer = csv.writer(self._buffer, quoting=csv.QUOTE_ALL)
        # Without a byte-order mark, Excel reads UTF-8 as the local code page.
        self.header = "\ufeff".encode() + self._line(self._names)

    def render(self, row: Row, result: RowResult) -> bytes:
        fields = self._head(row, result) | _usage(result)
        fields |= {"embedding": result.embedding, "choices": _choices(result)}
        fields["error"] = result.error
        if isinstance(result.answer, dict):
            fields |= {f"answer.{name}": result.answer.get(name) for name in self._properties}
        fields |= self._tail(row)
        return self._line(map(fields.get, self._names))

    def _line(self, values: Iterable[Any]) -> bytes:
        self._buffer.seek(0)
        self._buffer.truncate()
        self._writer.writerow(map(safe_cell, values))
        return self._buffer.getvalue().encode()


FORMATS: Final[dict[str, Callable[[JobSettings, list[str]], ResultsFormat]]] = {
    "text": lambda settings, _: TextFormat(settings),
    "jsonl": JsonLinesFormat,
    "csv": CsvFormat,
}


def safe_cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    text = "" if value is None else value if isinstance(value, str) else _json(value)
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
