"""Results as an .xlsx workbook. Text stays text, and none of it is lost."""

import tempfile
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any, Final

from triton_vllm_client.batch.errors import JobError, needs_extra
from triton_vllm_client.batch.reading.records import Note, as_text
from triton_vllm_client.batch.writing.formats import FORMULA
from triton_vllm_client.batch.writing.table import ResultsTable
from triton_vllm_protocol.values import brief

MAX_SHEET_ROWS: Final = 1_048_576
MAX_SHEET_COLUMNS: Final = 16_384
MAX_CELL_UNITS: Final = 32_767  # of UTF-16
_EXACT_BELOW: Final = 10**15  # a spreadsheet rounds a longer integer, such as an id
_WIDEST: Final = 60
_INSTEAD: Final = "end --results-file in .csv, .jsonl or .parquet"


def check_workbook(rows: int) -> None:
    with needs_extra("xlsx", "a workbook"):
        import xlsxwriter  # noqa: F401
    if rows >= MAX_SHEET_ROWS:
        most = f"{MAX_SHEET_ROWS - 1:,} under its header"
        raise JobError(f"{rows:,} rows do not fit a sheet, which holds {most}; {_INSTEAD}")


def write_workbook(file: IO[bytes], table: ResultsTable, note: Note) -> None:
    import xlsxwriter

    spans, widths = _measure(table)
    header = _header(table.columns.names, spans, note)
    with tempfile.TemporaryDirectory() as scratch:
        options = {"constant_memory": True, "use_zip64": True, "tmpdir": scratch}
        book = xlsxwriter.Workbook(file, options)
        sheet = book.add_worksheet("Results")
        sheet.freeze_panes(1, 0)
        bold = book.add_format({"bold": True})
        quoted = book.add_format({"quote_prefix": True})  # or editing it would make it a formula
        spread_widths = (w for w, span in zip(widths, spans, strict=True) for _ in range(span))
        for column, (name, width) in enumerate(zip(header, spread_widths, strict=True)):
            sheet.set_column(column, column, width + 2)
            sheet.write_string(0, column, name, bold)
        for line, row in enumerate(chain.from_iterable(table.batches()), 1):
            for column, cell in _placed(row, spans):
                if not isinstance(cell, str):
                    sheet.write(line, column, cell)
                elif cell:
                    sheet.write_string(line, column, cell, quoted if FORMULA.match(cell) else None)
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None  # the OSError


def _measure(table: ResultsTable) -> tuple[list[int], list[int]]:
    """For each of the table's columns, how many of the sheet's it needs, and how wide."""
    widths = list(map(len, table.columns.names))
    spans = [1] * len(widths)
    for row in chain.from_iterable(table.batches()):
        for index, cells in enumerate(map(_cells, row)):
            spans[index] = max(spans[index], len(cells))
            widths[index] = max(widths[index], len(str(cells[0])))
    return spans, [min(width, _WIDEST) for width in widths]


def _header(names: list[str], spans: list[int], note: Note) -> list[str]:
    header = []
    for name, span in zip(names, spans, strict=True):
        header += [name, *(f"{name} ({part})" for part in range(2, span + 1))]
        if span > 1:
            note(
                f"A cell holds {MAX_CELL_UNITS:,} characters, "
                f"so longer values of {brief(name)} go on in {brief(f'{name} (2)')}."
            )
    if len(header) > MAX_SHEET_COLUMNS:
        raise JobError("the values are too long for a sheet; they stay in the .job.jsonl file")
    return header


def _placed(row: list[Any], spans: list[int]) -> Iterator[tuple[int, Any]]:
    start = 0
    for value, span in zip(row, spans, strict=True):
        yield from enumerate(_cells(value), start)
        start += span


def _cells(value: Any) -> list[Any]:
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < _EXACT_BELOW):
        return [value]
    text, cells = as_text(value), []
    while len(text) > MAX_CELL_UNITS // 2:
        units = text[:MAX_CELL_UNITS].encode("utf-16-le")[: 2 * MAX_CELL_UNITS]
        cells.append(units.decode("utf-16-le", errors="ignore"))  # never half a character
        text = text[len(cells[-1]) :]
    return [*cells, text] if text or not cells else cells
