"""Parquet, through the optional pyarrow."""

from base64 import b64encode
from collections.abc import Iterator
from typing import Any, BinaryIO

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.records import Record


def read_parquet(file: BinaryIO) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise JobError("Parquet needs pyarrow: pip install pyarrow") from None
    if not file.seekable():
        raise JobError("Parquet cannot be read from a pipe; name the file")
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(batch_size=256, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(number, {name: _as_json(value) for name, value in row.items()})
    except (pyarrow.ArrowException, ValueError) as error:
        raise JobError(f"not readable as Parquet: {error}") from error


def _as_json(value: Any) -> Any:
    """Binary cells become data URLs, which is how every format holds a picture."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # Hugging Face's pictures
        value = value["bytes"] or value["path"]
    if isinstance(value, bytes):
        return "data:application/octet-stream;base64," + b64encode(value).decode()
    return value
