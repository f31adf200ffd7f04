"""What each row should have been answered with, beside what it was."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, Final

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.records import Record, as_text, find_column
from triton_vllm_client.batch.settings import JobSettings
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import brief, parse_json, suggest

FAILED: Final = "(failed)"
_NUMBER: Final = re.compile(r"[+-]?[0-9]{1,24}(\.[0-9]{1,24})?")


class Expectations:
    """Each of `named` is COLUMN, or FIELD=COLUMN for a field of the schema. Raises `JobError`."""

    def __init__(self, named: Sequence[str], settings: JobSettings, columns: list[str]) -> None:
        if (
            "text" not in (outputs := settings.task.outputs) and "label" not in outputs
        ) or settings.embed:
            raise JobError("--expected scores labels and texts, which this job does not give")
        if settings.iterations > 1:
            raise JobError("--expected takes no --iterations: repeats would narrow its intervals")
        self._has_schema, self._is_exact = bool(settings.json_schema), "label" not in outputs
        self._fields = list((settings.json_schema or {}).get("properties", ()))
        self._labels = {_loosely(each): each for each in settings.labels}
        self._exact_labels = frozenset(settings.labels)
        self._sources = [self._source(each, columns) for each in named]

    def pairs(self, record: Record, answer: str | None) -> Iterator[tuple[str, str, str]]:
        """For each thing that is expected of a row: its name, its value, and the one given."""
        parsed = json.loads(answer) if self._has_schema and answer is not None else answer
        for name, field, expected in self._expected(record):
            given = parsed.get(field) if field and isinstance(parsed, dict) else parsed
            yield name, self._plain(expected), FAILED if answer is None else self._plain(given)

    def check(self, records: Iterable[Record]) -> Iterator[str]:
        """Before any work. It yields remarks."""
        count, strays = 0, list[tuple[str, str]]()
        for record in records:
            for _, value, _ in self.pairs(record, None):
                count += 1
                if self._labels and value not in self._exact_labels and not strays:
                    strays.append((value, record.place))
        if not count:
            raise JobError("--expected: no row has a value to score")
        for value, place in strays:
            yield f"{place} expects {brief(value)}, which is none of the --labels, so is wrong"

    def _source(self, text: str, columns: list[str]) -> tuple[str, str | None]:
        field, name = None, text
        if "=" in text and not find_column(columns, text):
            wanted, _, name = text.partition("=")
            if not (field := find_column(self._fields, wanted)):
                hint = suggest(wanted, self._fields)
                raise JobError(f"--expected: --json-schema has no field {brief(wanted)}{hint}")
        if not (column := find_column(columns, name)):
            raise JobError(f"--expected: there is no column {brief(name)}{suggest(name, columns)}")
        return column, field or find_column(self._fields, column)

    def _expected(self, record: Record) -> Iterator[tuple[str, str | None, Any]]:
        for column, field in self._sources:
            if (cell := record.cell(column)) is None or cell != cell:  # pandas' gaps are NaN
                continue
            if field or not self._fields:
                yield field or column, field, cell
            elif isinstance(whole := _parsed(cell), dict):
                yield from ((name, name, whole[name]) for name in self._fields if name in whole)
            elif len(self._fields) == 1:
                yield self._fields[0], self._fields[0], cell
            else:
                raise JobError(
                    f"--expected: {brief(column)} on {record.place} is no JSON object; say which "
                    f"field it is, as in --expected {self._fields[0]}={column}"
                )

    def _plain(self, value: Any) -> str:
        """Labels and fields come from spreadsheets, which write TRUE for true and 1.0 for 1."""
        if self._has_schema and isinstance(whole := _parsed(value), dict | list):
            return json.dumps(whole, sort_keys=True, ensure_ascii=False)
        text = as_text(value).strip()
        if (self._is_exact and not self._has_schema) or text in self._exact_labels:
            return text
        return self._labels.get(loose := _loosely(text), loose)


def _loosely(text: str) -> str:
    return f"{Decimal(text).normalize():f}" if _NUMBER.fullmatch(text) else text.casefold()


def _parsed(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith(("{", "[")):
        with contextlib.suppress(InvalidArgumentError):
            return parse_json("the cell", cell)
    return cell
