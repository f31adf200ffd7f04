"""The same three rows in every shape of input."""

import gzip
import json
import sys

import openpyxl
import pyarrow
import pyarrow.parquet

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ROWS = [
    {"code": "00123", "prompt": "Café, please"},
    {"code": "00007", "prompt": 'two\nlines "here"'},
    {"code": "10000", "prompt": "42"},
]
SHAPES = ("one-line.json", "indented.json", "a.jsonl.gz", "a.JSON.zst", "unpacked.jsonl.gz")
SHAPES += ("a.xlsx", "shards", "columns/", "shards/*.gz", "**/*.parquet")


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def workbook(path, rows, more_sheets=()):
    """A cell is a value, or a value and its format code."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, content in (*more_sheets, ("Data", rows)):
        sheet = book.create_sheet(title)
        for line, row in enumerate(content, 1):
            for column, cell in enumerate(row, 1):
                value, code = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(line, column, value).number_format = code
    book.save(path)


def write_shapes(job):
    (job / "one-line.json").write_text(json.dumps(ROWS))
    (job / "indented.json").write_text(json.dumps(ROWS, indent=2), "utf-16", newline="\r\n")
    (job / "a.jsonl.gz").write_bytes(
        gzip.compress(lines(ROWS[:1])) + gzip.compress(lines(ROWS[1:]))
    )
    (job / "a.JSON.zst").write_bytes(zstd.compress(json.dumps(ROWS).encode()))
    (job / "unpacked.jsonl.gz").write_bytes(lines(ROWS))
    cells = [[None, (int(row["code"]), "00000"), row["prompt"]] for row in ROWS]
    cells[2][2] = 42
    top = [["Prompt"], [], [None, "code", " prompt "]]
    workbook(job / "a.xlsx", [*top, cells[0], [], *cells[1:]], [("Notes", [["Read me"]])])
    for folder in ("shards", "columns"):
        (job / folder).mkdir()
        (job / folder / "_SUCCESS").touch()
        (job / folder / "README.md").write_text("About")
    for number, row in zip((1, 2, 10), ROWS, strict=True):
        (job / f"shards/part-{number}.jsonl.gz").write_bytes(gzip.compress(lines([row])))
        table = pyarrow.Table.from_pylist([row])
        pyarrow.parquet.write_table(table, job / f"columns/{number}.parquet")
