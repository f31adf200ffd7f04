"""One row of input, whatever the format, and how its columns are found."""

import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Final

from msgspec import Struct, json

MAX_ROW_CHARACTERS: Final = 64 << 20
MAX_COLUMNS: Final = 4096
ENCODER: Final = json.Encoder(enc_hook=str)

Note = Callable[[str], None]  # tells the user of a guess
ColumnCheck = Callable[[Sequence[str]], str | None]  # what the job would miss among these columns


@dataclass(frozen=True)
class Reading:
    """What a reader is told, and where it reports."""

    check: ColumnCheck
    note: Note
    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    arrow_types: dict[str, set[Any]] = field(default_factory=dict)  # that the input declares
    all_cells: bool = False


class Record(Struct, array_like=True, gc=False):
    line: int  # where it starts; for Parquet and tables, its row number
    fields: dict[str, Any]
    fault: str | None = None  # why it could not be read
    file: str = ""  # where the input is several files

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f" of {self.file}" if self.file else "")

    @property
    def fingerprint(self) -> bytes:
        """Stored jobs hold digests of this, so it must not change."""
        return ENCODER.encode((self.fields, self.fault is None))

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.fingerprint)

    def cell(self, name: str) -> Any:
        """A column's value, or None where it is absent or blank."""
        column = find_column(self.fields, name)
        value = None if column is None else self.fields[column]
        return None if isinstance(value, str) and (not value or value.isspace()) else value


def fingerprints_of(records: Iterable[Record]) -> bytes:
    """Each one's `fingerprint`, joined."""
    lines = ENCODER.encode_lines([(each.fields, each.fault is None) for each in records])
    return lines.replace(b"\n", b"")


def as_text(value: Any) -> str:
    """A value as one cell of text: nothing for null, and JSON for all but text."""
    if value is None:
        return ""
    return value if isinstance(value, str) else ENCODER.encode(value).decode()


@lru_cache(maxsize=MAX_COLUMNS)
def column_key(name: str) -> str:
    """`Review Text`, `review_text` and `reviewText` name the same column."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def find_column(columns: Iterable[str], name: str) -> str | None:
    """The column that `name` means. An exact match beats another spelling."""
    if name in columns:
        return name
    key = column_key(name)
    for column in columns:  # a plain loop, since every row asks for several that it lacks
        if column_key(column) == key:
            return column
    return None
