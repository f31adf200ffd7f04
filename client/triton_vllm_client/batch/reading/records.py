"""One row of input, whatever the format, and how its columns are found."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Final

from msgspec import Struct

MAX_ROW_CHARACTERS: Final = 64 << 20
MAX_COLUMNS: Final = 4096


class Record(Struct, array_like=True):
    line: int  # where it starts; for Parquet, its row number
    fields: dict[str, Any]
    fault: str | None = None  # why it could not be read


@lru_cache(maxsize=MAX_COLUMNS)
def column_key(name: str) -> str:
    """`Review Text`, `review_text` and `reviewText` name the same column."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def find_column(columns: Iterable[str], name: str) -> str | None:
    """The column that `name` means. An exact match beats another spelling."""
    if name in columns:
        return name
    key = column_key(name)
    return next((column for column in columns if column_key(column) == key), None)
