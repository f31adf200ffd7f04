"""Parquet, a few rows at a time."""

from base64 import b64encode
from collections.abc import Iterator
from typing import IO, Any, Final

from triton_vllm_client.batch.errors import JobError, needs_extra
from triton_vllm_client.batch.reading.records import Reading, Record

BINARY_PREFIX: Final = "data:application/octet-stream;base64,"


def read_parquet(file: IO[bytes], reading: Reading) -> Iterator[Record]:
    with needs_extra("parquet", "Parquet"):
        import pyarrow
        import pyarrow.parquet
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for column in table.schema_arrow:
            reading.arrow_types.setdefault(column.name, set()).add(column.type)
        batches = table.iter_batches(batch_size=256, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(number, with_data_urls(row))
    except (pyarrow.ArrowException, ValueError) as error:
        raise JobError(f"not readable as Parquet: {error}") from error


def with_data_urls(row: dict[str, Any]) -> dict[str, Any]:
    """Binary cells become data URLs, which is how every format holds a picture or a sound."""
    for name, value in row.items():
        if type(value) is dict and value.keys() == {"bytes", "path"}:  # Hugging Face's files
            row[name] = value = value["bytes"] or value["path"]
        if type(value) is bytes:
            row[name] = BINARY_PREFIX + b64encode(value).decode()
    return row
