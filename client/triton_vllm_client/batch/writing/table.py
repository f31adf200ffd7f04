"""A finished job's rows as a table, read back from JSON Lines, and the types of its columns."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import msgspec

from triton_vllm_client.batch.reading.records import as_text
from triton_vllm_client.batch.writing.columns import Columns

if TYPE_CHECKING:
    from narwhals.dtypes import DType

_BATCH_BYTES: Final = 1 << 18
_MOST_FIELDS: Final = 256  # an object with more is a mapping, whose keys are data


@dataclass(frozen=True)
class ResultsTable:
    path: Path
    columns: Columns
    arrow_types: Mapping[str, set[Any]]  # that the input declared, by its names

    def batches(self) -> Iterator[list[list[Any]]]:
        """A few rows at a time, each with its values for `columns.names`."""
        with self.path.open("rb") as file:
            while lines := file.readlines(_BATCH_BYTES):
                yield [self.columns.flat(msgspec.json.decode(line)) for line in lines]


class ColumnType:
    """The narrowest type that holds all the values it is shown. If none does, they become text."""

    def __init__(self, example: Any = None) -> None:
        self._kinds: set[type] = set()
        self._largest = 0
        self._parts: defaultdict[str | None, ColumnType] = defaultdict(ColumnType)  # None: items
        self.add([example])

    def add(self, values: Sequence[Any]) -> None:
        kinds = set(map(type, values)) - {type(None)}
        self._kinds |= kinds
        if int in kinds:
            self._largest = max(self._largest, *(abs(v) for v in values if type(v) is int))
        if list in kinds:
            self._parts[None].add([item for v in values if type(v) is list for item in v])
        if dict in kinds:
            objects = [value for value in values if type(value) is dict]
            for key in dict.fromkeys(key for each in objects for key in each):
                if len(self._parts) <= _MOST_FIELDS:
                    self._parts[key].add([each.get(key) for each in objects])

    def dtype(self) -> "DType":
        import narwhals

        return self._exact() or narwhals.String()

    def fitted(self, values: Sequence[Any]) -> Sequence[Any]:
        if self._exact() is None:
            return [None if value is None else as_text(value) for value in values]
        return values

    def _exact(self) -> "DType | None":
        import narwhals as nw

        kinds = self._kinds
        if kinds <= {str}:
            return nw.String()
        if kinds == {bool}:
            return nw.Boolean()
        if kinds == {int}:
            return nw.Int64() if self._largest < 2**63 else None
        if kinds <= {int, float}:
            return nw.Float64() if self._largest <= 2**53 else None
        parts = {key: dtype for key, part in self._parts.items() if (dtype := part._exact())}
        if len(kinds) > 1 or not 0 < len(parts) == len(self._parts) <= _MOST_FIELDS:
            return None
        if kinds == {list}:
            return nw.List(parts[None])
        return nw.Struct({str(key): dtype for key, dtype in parts.items()})
