"""The formats that are written whole, from a finished job's rows."""

from collections.abc import Callable
from typing import IO, Final, NamedTuple

from triton_vllm_client.batch.reading.records import Note
from triton_vllm_client.batch.writing.formats import csv_header, csv_line
from triton_vllm_client.batch.writing.parquet import check_parquet, write_parquet
from triton_vllm_client.batch.writing.table import ResultsTable
from triton_vllm_client.batch.writing.workbook import check_workbook, write_workbook


class Export(NamedTuple):
    write: Callable[[IO[bytes], ResultsTable, Note], None]
    check: Callable[[int], None] = lambda _: None  # takes the number of rows, before any work


def _write_csv(file: IO[bytes], table: ResultsTable, _: Note) -> None:
    file.write(csv_header(table.columns.names))
    for batch in table.batches():
        file.writelines(map(csv_line, batch))


EXPORTS: Final = {
    "parquet": Export(write_parquet, check_parquet),
    "xlsx": Export(write_workbook, check_workbook),
    "csv": Export(_write_csv),  # for `map`, which could not read its values back from CSV
}
