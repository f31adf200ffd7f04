"""A sheet of an .xlsx workbook. The header is the first row that names the needed columns."""

import re
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice, zip_longest
from typing import IO, Any, Final

from triton_vllm_client.batch.errors import JobError, needs_extra
from triton_vllm_client.batch.reading.number_formats import as_shown
from triton_vllm_client.batch.reading.records import Note, Reading, Record, column_key
from triton_vllm_client.batch.reading.sheet_layout import SheetLayout
from triton_vllm_client.batch.reading.tables import HEADER_SEARCH_LINES, distinct_names
from triton_vllm_protocol.values import brief

_ALWAYS_TEXT: Final = frozenset({"prompt", "query", "document"})
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")
_PLAIN_FORMATS: Final = ("General", "0")


def read_workbook(file: IO[bytes], reading: Reading) -> Iterator[Record]:
    with needs_extra("xlsx", "a workbook"):
        import openpyxl

    def load(values: bool) -> Any:
        return openpyxl.load_workbook(file, read_only=True, data_only=values, keep_links=False)

    warnings.filterwarnings("ignore", module="openpyxl")  # of features that saving would lose
    try:
        sheet, line, header = _find_table(load(values=True).worksheets, reading)
        formulas = cache(lambda: enumerate(_rows(load(values=False)[sheet.title]), 1))
        layout = SheetLayout() if reading.all_cells else SheetLayout.of(sheet)
        for index, name in enumerate(header, 1):
            if name and any(index in columns for columns in layout.hidden_columns):
                reading.note(f"the column {brief(name)} is hidden, and is read like the others")
        records = _read_rows(sheet, line, header, formulas, layout)
        yield from _shown(records, layout.hidden_rows, reading.note)
    except JobError:
        raise
    except Exception as error:  # a damaged archive can make openpyxl raise anything
        raise JobError(
            f"not readable as a workbook ({error}); save it as .xlsx with no password, "
            "or name its true format with --input-format"
        ) from error


def _find_table(sheets: list[Any], reading: Reading) -> tuple[Any, int, list[str]]:
    """The sheet, and its header's line and names."""
    titles = ", ".join(brief(sheet.title) for sheet in sheets[:20])
    if (named := reading.sheet) is None:
        sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    elif not (sheets := [each for each in sheets if _same_title(each.title, named)]):
        raise JobError(f"no sheet {brief(named)} (the sheets are {titles})")
    faults = []
    for sheet in sheets:
        try:
            line, header = _find_header(sheet, reading)
        except JobError as error:
            faults.append(f"sheet {brief(sheet.title)}, {error}")
            continue
        if len(sheets) > 1:
            reading.note(f"reading sheet {brief(sheet.title)} of {titles}; --sheet names another")
        return sheet, line, header
    raise JobError("\n".join(faults[:5]) or f"every sheet is hidden; --sheet names one of {titles}")


def _same_title(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def _find_header(sheet: Any, reading: Reading) -> tuple[int, list[str]]:
    head = islice(_rows(sheet), HEADER_SEARCH_LINES)
    texts = ([_text(cell).strip() for cell in row] for row in head)
    rows = {line: names for line, names in enumerate(texts, 1) if any(names)}
    if not rows:
        raise JobError(f"lines 1 to {HEADER_SEARCH_LINES} are empty")
    filled = {line: list(filter(None, names)) for line, names in rows.items()}
    wide = [line for line in rows if len(filled[line]) > 1]
    if not (fitting := [line for line in rows if not reading.check(filled[line])]):
        likeliest = min(wide or rows)
        raise JobError(f"line {likeliest}: {reading.check(filled[likeliest])}")
    # A title may be the very name of a column.
    line = wide[0] if wide and wide[0] in fitting else fitting[0]
    if line > min(rows):
        reading.note(f"the header is on line {line}; what is above it is skipped")
    return line, rows[line]


def _read_rows(
    sheet: Any,
    line: int,
    header: list[str],
    formulas: Callable[[], Iterator[tuple[int, Any]]],
    layout: SheetLayout,
) -> Iterator[Record]:
    names = distinct_names(header, line)
    for number, cells in layout.filled(islice(enumerate(_rows(sheet), 1), line, None)):
        own = [cell for cell in cells if getattr(cell, "row", None) == number]
        fields = {}
        for index, (name, cell) in enumerate(zip_longest(names, cells)):
            text = _text(cell) if cell else ""
            if text or (name and header[index]):  # a column with no name counts where it is used
                name = name or f"column_{index + 1}"
                fields[name] = _value(name, cell, text)
        fault = None
        if empty := [cell for cell in own if _may_be_uncalculated(cell)]:
            written = next(row for at, row in formulas() if at == number)
            if cell := next((c for c in empty if written[c.column - 1].data_type == "f"), None):
                fault = (
                    f"{cell.coordinate} is a formula with no saved value; open the file and save it"
                )
        if fault or any(_text(cell).strip() for cell in own):  # or it only makes a tall row taller
            yield Record(number, fields, fault)


def _shown(records: Iterator[Record], hidden_rows: set[int], note: Note) -> Iterator[Record]:
    left_out = []
    try:
        for record in records:
            if record.line in hidden_rows:
                left_out.append(record.line)
            else:
                yield record
    finally:  # also where --limit ends the reading
        if left_out:
            note(
                f"left out the rows that are hidden or filtered: {len(left_out):,}, from line "
                f"{left_out[0]}; --all-cells reads them"
            )


def _may_be_uncalculated(cell: Any) -> bool:
    """Libraries write formulas without their values."""
    return cell.value is None and cell.data_type == "n" and hasattr(cell, "column")


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would drop rows
    yield from sheet.rows


def _value(name: str, cell: Any, text: str) -> Any:
    """A number with no format stays one, so that it is one in the results too."""
    is_number = text and type(cell.value) in (int, float) and cell.number_format in _PLAIN_FORMATS
    if not is_number or column_key(name) in _ALWAYS_TEXT:
        return text
    return float(text) if "." in text else int(text)


def _text(cell: Any) -> str:
    if cell.value is None:
        return ""
    if not isinstance(cell.value, str):
        return as_shown(cell.value, cell.number_format or "General")
    text = _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), cell.value)
    return re.sub("\r\n?", "\n", text)
