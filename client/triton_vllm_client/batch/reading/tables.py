"""CSV and TSV. The header is the first row that names the columns which the job needs."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Final

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.records import (
    MAX_ROW_CHARACTERS,
    ColumnCheck,
    Note,
    Record,
    column_key,
)

HEADER_SEARCH_LINES: Final = 30
_SEPARATORS: Final = ",;\t|"
_FENCE: Final = "```"  # around a table that was copied from a chat
_NO_SEPARATOR: Final = "\udfff"  # decoded text never holds it


@dataclass(frozen=True)
class _Header:
    start: int  # lines above it
    end: int  # lines up to the first row of data
    names: list[str]
    separator: str
    padded: bool  # a space follows each separator

    @property
    def is_single(self) -> bool:
        return sum(map(bool, self.names)) == 1


def read_table(
    lines: Iterator[str], usual_separator: str, check: ColumnCheck, note: Note
) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(islice(lines, HEADER_SEARCH_LINES))
    if not any(line.strip() for line in head):
        return
    header = _find_header(head, usual_separator, check, note)
    if any(line.strip() and not line.startswith("sep=") for line in head[: header.start]):
        note(f"the header is on line {header.start + 1}; what is above it is skipped")
    names = distinct_names(header.names, header.start + 1)
    is_fenced, noted = any(line.startswith(_FENCE) for line in head[: header.start]), False
    for number, cells in _rows(chain(head[header.end :], lines), header):
        if isinstance(cells, str):
            yield Record(number, {}, cells)
        elif any(map(str.strip, cells)) and not (is_fenced and cells == [_FENCE]):
            if len(cells) < len(names) and not noted:
                note(f"line {number} has {len(cells)} of {len(names)} cells; the rest are empty")
                noted = True
            yield _record(number, names, cells)


def _record(number: int, names: list[str], cells: list[str]) -> Record:
    if len(cells) == len(names):
        return Record(number, dict(zip(names, cells)))  # noqa: B905 (which takes as long again)
    fields = dict(zip(names, chain(cells, [""] * len(names)), strict=False))
    if any(map(str.strip, cells[len(names) :])):
        fault = f"{len(cells)} cells under {len(names)} columns; quote cells that hold a separator"
        return Record(number, fields, fault)
    return Record(number, fields)


def _find_header(head: list[str], usual_separator: str, check: ColumnCheck, note: Note) -> _Header:
    readings = [
        _best_reading(head, start, usual_separator, check)
        for start, line in enumerate(head)
        if line.strip()
    ]
    for reading, below in zip(readings, [*readings[1:], None], strict=True):
        if check(reading.names):
            continue
        # A title may be the very name of a column, and a row may begin with one.
        if reading.is_single and below and not below.is_single and not check(below.names):
            if reading.separator == below.separator or _heads_a_table(below, head):
                return below
            note(
                f"line {below.start + 1} is read as a row; "
                f"if it is the header, delete line {reading.start + 1}"
            )
        return reading
    likeliest = next((each for each in readings if not each.is_single), readings[0])
    raise JobError(f"line {likeliest.start + 1}: {check(likeliest.names)}")


def _heads_a_table(header: _Header, head: list[str]) -> bool:
    """Prose has a space after its commas, and no rows of as many cells below it."""
    rows = csv.reader(filter(str.strip, head[header.end :]), delimiter=header.separator)
    widths = [len(cells) for cells in rows]
    return not header.padded and bool(widths) and min(widths) >= len(header.names)


def table_format(line: str, check: ColumnCheck) -> str | None:
    """The format whose header this line could be."""
    if "\t" in line.strip():
        return "tsv"
    return None if check(_best_reading([line], 0, ",", check).names) else "csv"


def _best_reading(head: list[str], start: int, usual_separator: str, check: ColumnCheck) -> _Header:
    separators = dict.fromkeys(usual_separator + _SEPARATORS)
    return max(
        (_read_header(head, start, separator) for separator in separators),
        key=lambda reading: (not check(reading.names), len(reading.names)),
    )


def _read_header(head: list[str], start: int, separator: str) -> _Header:
    reader = csv.reader(head[start:], delimiter=separator, skipinitialspace=True)
    try:
        names = [name.strip() for name in next(reader)]
    except csv.Error as error:
        raise JobError(f"line {start + 1}: {error}") from error
    padded = len(names) > 1 and head[start].count(separator + " ") >= len(names) - 1
    # Spreadsheets leave another locale's separator unquoted in a table of one column.
    separator = separator if len(names) > 1 else _NO_SEPARATOR
    while names and not names[-1]:
        names.pop()
    return _Header(start, start + reader.line_num, names, separator, padded)


def distinct_names(header: list[str], line: int) -> list[str]:
    names = [name or f"column_{index + 1}" for index, name in enumerate(header)]
    seen = set()
    for name in names:
        if column_key(name) in seen:
            raise JobError(f"line {line}: two columns are named {name!r}; rename one")
        seen.add(column_key(name))
    return names


def _rows(lines: Iterable[str], header: _Header) -> Iterator[tuple[int, list[str] | str]]:
    """Each row's first line, and its cells or why they cannot be read."""
    latest = ""

    def remembered() -> Iterator[str]:
        nonlocal latest
        for line in lines:
            latest = line
            yield line

    reader = csv.reader(
        remembered(), delimiter=header.separator, skipinitialspace=header.padded, strict=True
    )
    with suppress(StopIteration):
        while True:
            number = header.end + reader.line_num + 1
            try:
                yield number, next(reader)
            except csv.Error as error:
                if header.end + reader.line_num > number or "expected after" not in str(error):
                    # Where this row ends, and so every later row, would be a guess.
                    raise JobError(
                        f"line {number}: a quote opens a cell and is not closed at its end; "
                        'quote the whole cell and write each quote inside it as ""'
                    ) from error
                yield number, _unquoted(latest, header)


def _unquoted(line: str, header: _Header) -> list[str] | str:
    """Read a line such as `"Hi," she said` from a writer that does no quoting."""
    if header.separator in ("\t", _NO_SEPARATOR):
        return line.removesuffix("\n").split(header.separator)
    return 'text follows a closing quote; write each quote inside a quoted cell as ""'
