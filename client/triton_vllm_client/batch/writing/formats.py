"""A finished row as bytes, in each results format."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Final, Protocol

import msgspec

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.outcome import Outcome
from triton_vllm_client.batch.reading.records import find_column
from triton_vllm_client.batch.rows import OWN_SETTINGS, Row
from triton_vllm_client.batch.settings import Settings

SEPARATOR: Final = "\n\n=========\n\n"
_FORMATS: Final = {".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv"}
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


class Format(Protocol):
    header: bytes

    def render(self, row: Row, outcome: Outcome) -> bytes: ...


def format_of(path: str, named: str | None) -> str:
    """`named` wins, but no file gets a name that promises what is not in it."""
    suffix = Path(path).suffix.lower()
    if _BINARY.fullmatch(suffix) or (_OTHER_TEXT.fullmatch(suffix) and not named):
        raise JobError(f"cannot write {suffix} files; end --results-file in .txt, .jsonl or .csv")
    return named or _FORMATS.get(suffix, "text")


def make_format(name: str, settings: Settings, columns: Iterable[str]) -> Format:
    if name == "text":
        return TextFormat(settings)
    if name == "csv":
        return CsvFormat(settings, list(columns))
    return JsonLinesFormat(settings, list(columns))


class TextFormat:
    header = b""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def render(self, row: Row, outcome: Outcome) -> bytes:
        settings = self._settings
        lead = f"[{row.adapter or 'base model'}]\n" if settings.compares else ""
        if not settings.exclude_inputs_in_outputs:
            continues = not (settings.chat or settings.embed or outcome.is_reply)
            lead += outcome.prompt + ("" if continues else "\n")
        return "".join(lead + text + SEPARATOR for text in answer_texts(outcome)).encode()


def answer_texts(outcome: Outcome) -> list[str]:
    if outcome.error:
        return [""]
    if outcome.embedding is not None:
        return [_json(outcome.embedding)]
    return [choice.text for choice in outcome.choices]


class _Columns:
    """A row's own fields, then the input's columns under names that are free."""

    def __init__(self, settings: Settings, columns: list[str], own: Iterable[str]) -> None:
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

    def _head(self, row: Row, outcome: Outcome) -> dict[str, Any]:
        fields: dict[str, Any] = {"id": row.id}
        if self._settings.iterations > 1:
            fields["iteration"] = row.iteration
        if self._settings.compares:
            fields["lora_name"] = row.adapter or None
        first = outcome.choices[0] if outcome.choices else None
        fields["prompt"] = outcome.prompt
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


def _own_names(settings: Settings, columns: list[str]) -> list[str]:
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
        "choices": detailed or find_column(columns, OWN_SETTINGS),
        "error": True,
    }
    return [name for name in wanted if wanted[name]]


def _holds_a_picture(value: Any) -> bool:
    pictures = value if isinstance(value, list) else [value]
    return any(isinstance(each, str) and each.startswith("data:") for each in pictures)


def _choices(outcome: Outcome) -> list[dict[str, Any]] | None:
    """Every choice in full, where the first one's text does not say it all."""
    scored = outcome.prompt_logprobs or any(choice.logprobs for choice in outcome.choices)
    if len(outcome.choices) < 2 and not scored:
        return None
    return [
        {
            "text": choice.text,
            "finish_reason": choice.finish_reason,
            "token_ids": choice.token_ids,
            "cumulative_logprob": choice.cumulative_logprob,
            "logprobs": choice.logprobs or None,
            "prompt_logprobs": outcome.prompt_logprobs,
        }
        for choice in outcome.choices
    ]


def _usage(outcome: Outcome) -> dict[str, int]:
    return {name: getattr(outcome, name) for name in _USAGE}


class JsonLinesFormat(_Columns):
    header = b""

    def __init__(self, settings: Settings, columns: list[str]) -> None:
        own = [*_own_names(settings, columns), "usage"]
        super().__init__(settings, columns, [*own, "answer"] if settings.json_schema else own)

    def render(self, row: Row, outcome: Outcome) -> bytes:
        fields = self._head(row, outcome)
        if self._settings.json_schema:
            fields["answer"] = outcome.answer
        if self._settings.embed:
            fields["embedding"] = outcome.embedding
        if choices := _choices(outcome):
            fields["choices"] = choices
        fields["usage"] = _usage(outcome)
        fields["error"] = outcome.error
        line = _json(fields | self._tail(row))
        return (_UNSAFE_IN_JSON.sub(lambda m: f"\\u{ord(m[0]):04x}", line) + "\n").encode()


class CsvFormat(_Columns):
    def __init__(self, settings: Settings, columns: list[str]) -> None:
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

    def render(self, row: Row, outcome: Outcome) -> bytes:
        fields = self._head(row, outcome) | _usage(outcome)
        fields |= {"embedding": outcome.embedding, "choices": _choices(outcome)}
        fields["error"] = outcome.error
        if isinstance(outcome.answer, dict):
            fields |= {f"answer.{name}": outcome.answer.get(name) for name in self._properties}
        fields |= self._tail(row)
        return self._line(map(fields.get, self._names))

    def _line(self, values: Iterable[Any]) -> bytes:
        self._buffer.seek(0)
        self._buffer.truncate()
        self._writer.writerow(map(safe_cell, values))
        return self._buffer.getvalue().encode()


def safe_cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    text = "" if value is None else value if isinstance(value, str) else _json(value)
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
