"""The rows that `map` takes and gives back: a list, or any table that Narwhals knows."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, Protocol, cast

import msgspec
import narwhals as nw

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.parquet import with_data_urls
from triton_vllm_client.batch.reading.records import Record
from triton_vllm_client.batch.writing.columns import Columns
from triton_vllm_client.batch.writing.table import ColumnType
from triton_vllm_protocol.values import brief


class MapRows(Protocol):
    columns: list[str]

    def __len__(self) -> int: ...
    def records(self) -> Iterator[Record]: ...

    def repeated(self, times: int) -> "MapRows":
        """Each row so many times, as there is an answer for each adapter."""

    def joined(self, layout: Columns, own: dict[str, list[Any]]) -> Any:
        """The results' own columns, and then the input's with their values untouched."""


def rows_of(given: Any) -> MapRows:
    try:
        table = nw.from_native(given, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError:
        raise JobError("rows has two columns of one name; rename one") from None
    if isinstance(table, nw.Series):
        return _FrameRows(table.alias("prompt").to_frame())
    if isinstance(table, nw.DataFrame):
        return _FrameRows(table)
    if isinstance(table, nw.LazyFrame):
        raise JobError("rows is a lazy table; collect it, or call map on each of its partitions")
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | Mapping):
        raise JobError(
            f"rows must be a list, or a pandas, Polars or Arrow table, not {brief(given)}"
        )
    return _ListRows(list(given))


class _ListRows:
    def __init__(self, items: list[Any]) -> None:
        self._rows = list(map(_fields_of, items))
        self.columns = list(dict.fromkeys(chain.from_iterable(self._rows)))

    def __len__(self) -> int:
        return len(self._rows)

    def records(self) -> Iterator[Record]:
        return _records(self._rows)

    def repeated(self, times: int) -> MapRows:
        return _ListRows([row for row in self._rows for _ in range(times)]) if times > 1 else self

    def joined(self, layout: Columns, own: dict[str, list[Any]]) -> list[dict[str, Any]]:
        rows = []
        for given, values in zip(self._rows, zip(*own.values(), strict=True), strict=True):
            row = dict(zip(own, values, strict=True))
            if given.get(layout.id_column or "id") is not None:
                row["id"] = given[layout.id_column or "id"]
            rows.append(
                row | {new: given[old] for old, new in layout.carried.items() if old in given}
            )
        return rows


def _fields_of(item: Any) -> dict[str, Any]:
    if hasattr(item, "model_dump"):
        item = item.model_dump()
    elif hasattr(item, "_asdict"):
        item = item._asdict()
    elif hasattr(item, "__dataclass_fields__"):
        item = {name: getattr(item, name) for name in item.__dataclass_fields__}
    if isinstance(item, Mapping):
        return {str(name): value for name, value in item.items()}
    return {"messages" if isinstance(item, list) else "prompt": item}


class _FrameRows:
    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self.columns = list(map(str, frame.columns))  # pandas allows any label
        self._frame = frame.rename(dict(zip(frame.columns, self.columns, strict=True)))

    def __len__(self) -> int:
        return len(self._frame)

    def records(self) -> Iterator[Record]:
        return _records(self._frame.iter_rows(named=True))

    def repeated(self, times: int) -> MapRows:
        places = (at // times for at in range(len(self) * times))
        return _FrameRows(self._frame[list(places)]) if times > 1 else self

    def joined(self, layout: Columns, own: dict[str, list[Any]]) -> Any:
        frame = self._frame
        columns = {name: self._series(name, own[name], layout.own[name]) for name in own}
        if layout.id_column:
            columns["id"] = frame.get_column(layout.id_column)
        columns |= {new: frame.get_column(old) for old, new in layout.carried.items()}
        # Added to the frame itself, so that pandas keeps the index.
        return frame.with_columns(**columns)[list(columns)].to_native()

    def _series(self, name: str, values: list[Any], example: Any) -> nw.Series[Any]:
        kind, backend = ColumnType(example), self._frame.implementation
        kind.add(values)
        if not backend.is_pandas_like():
            return nw.new_series(name, kind.fitted(values), kind.dtype(), backend=backend)
        pandas = backend.to_native_namespace()
        # An answer's column has gaps where rows failed, which NumPy's integers cannot hold.
        gaps = {nw.Int64: "Int64", nw.Boolean: "boolean"} if name.startswith("answer.") else {}
        dtypes = {nw.Int64: "int64", nw.Float64: "float64", nw.String: str, **gaps}
        dtype = dtypes.get(type(kind.dtype()), object)
        native = pandas.Series(kind.fitted(values), dtype=dtype)
        return cast(nw.Series[Any], nw.from_native(native, series_only=True))


def _records(rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        try:
            fields = msgspec.to_builtins(with_data_urls(dict(row)), str_keys=True, enc_hook=_plain)
            yield Record(number, fields)
        except (TypeError, ValueError, RecursionError) as error:
            yield Record(number, {}, f"the row cannot be held as JSON: {error}")


def _plain(value: Any) -> Any:
    """NumPy's values, pandas' missing values, and whatever else a cell may hold."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
