"""Results as Parquet, with typed columns."""

from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, Final

from triton_vllm_client.batch.errors import needs_extra
from triton_vllm_client.batch.reading.parquet import BINARY_PREFIX
from triton_vllm_client.batch.reading.records import Note
from triton_vllm_client.batch.writing.table import ColumnType, ResultsTable

_GROUP_ROWS: Final = 1 << 16
_GROUP_BYTES: Final = 32 << 20


def check_parquet(_: int) -> None:
    with needs_extra("parquet", "Parquet"):
        import pyarrow.parquet  # noqa: F401


def write_parquet(file: IO[bytes], table: ResultsTable, _: Note) -> None:
    import pyarrow
    import pyarrow.parquet

    columns = _typed_columns(table)
    schema = pyarrow.schema({name: column.type() for name, column in columns.items()})
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        group, rows, size = [], 0, 0
        for batch in table.batches():
            cells = zip(columns.values(), zip(*batch, strict=True), strict=True)
            group.append(pyarrow.record_batch([c.array(values) for c, values in cells], schema))
            rows, size = rows + len(batch), size + group[-1].nbytes
            if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(group))
                group, rows, size = [], 0, 0
        if group:
            writer.write_table(pyarrow.Table.from_batches(group))


def _typed_columns(table: ResultsTable) -> dict[str, "_ArrowColumn"]:
    import pyarrow

    layout, declared = table.columns, dict[str, Any]()
    for source, name in {layout.id_column or "id": "id", **layout.carried}.items():
        if len(types := table.arrow_types.get(source, set())) == 1:  # shards may disagree
            [declared[name]] = types
    if "embedding" in layout.own:
        declared["embedding"] = pyarrow.list_(pyarrow.float32())  # as the model gives it
    columns = {
        name: _ArrowColumn(layout.own.get(name), declared.get(name)) for name in layout.names
    }
    for batch in table.batches():
        for column, values in zip(columns.values(), zip(*batch, strict=True), strict=True):
            column.add(values)
    return columns


class _ArrowColumn:
    """It has the type that the input declared, if all its values can be given that type again."""

    def __init__(self, example: Any, declared: Any) -> None:
        self._found = ColumnType(example)
        self._declared = declared

    def add(self, values: Sequence[Any]) -> None:
        import pyarrow

        self._found.add(values)
        declared, self._declared = self._declared, None
        if declared is not None:
            with suppress(pyarrow.ArrowException, OverflowError, TypeError, ValueError):
                _restore(values, declared)
                self._declared = declared

    def type(self) -> Any:
        import narwhals

        if self._declared is not None:
            return self._declared
        return narwhals.Schema({"": self._found.dtype()}).to_arrow().types[0]

    def array(self, values: Sequence[Any]) -> Any:
        import pyarrow

        if self._declared is not None:
            return _restore(values, self._declared)
        return pyarrow.array(self._found.fitted(values), self.type())


def _restore(values: Sequence[Any], declared: Any) -> Any:
    import pyarrow

    if _is_binary(declared):
        data = [v and b64decode(str(v).removeprefix(BINARY_PREFIX), validate=True) for v in values]
        return pyarrow.array(data, declared)
    return pyarrow.array(values, _in_json(declared)).cast(declared)


def _in_json(declared: Any) -> Any:
    """The type that a value has while it is held as JSON."""
    import pyarrow
    from pyarrow import types

    if _is_binary(declared) or types.is_map(declared):
        raise TypeError("JSON does not tell it from text or a list")
    if types.is_temporal(declared) or types.is_decimal(declared):
        return pyarrow.string()
    if types.is_dictionary(declared):
        return _in_json(declared.value_type)
    if types.is_struct(declared):
        return pyarrow.struct({field.name: _in_json(field.type) for field in declared})
    return pyarrow.list_(_in_json(declared.value_type)) if types.is_nested(declared) else declared


def _is_binary(declared: Any) -> bool:
    from pyarrow import types

    kinds = (types.is_binary, types.is_large_binary, types.is_fixed_size_binary)
    return any(is_kind(declared) for is_kind in kinds)
