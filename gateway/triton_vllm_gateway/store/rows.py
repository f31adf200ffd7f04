"""What files and batches have in common: their ids, their pages, and their owner's room."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Table, func, select

from triton_vllm_gateway.store.tables import batches, files

ROW_BYTES: Final = 1024
"""What a file, a batch or a response counts for beside its content, so that none is free."""


class Page(NamedTuple):
    limit: int
    after: str | None
    ascending: bool


def new_id(prefix: str) -> str:
    """Ids sort by age."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(6)}"


def read_page(
    db: Connection, table: Table, page: Page, *wanted: ColumnElement[bool]
) -> Sequence[Row[Any]]:
    """With one row beyond the page's limit, if there is one."""
    id = table.c.id
    query = select(table).where(*wanted).order_by(id if page.ascending else id.desc())
    if page.after:
        query = query.where(id > page.after if page.ascending else id < page.after)
    return db.execute(query.limit(page.limit + 1)).all()


def stored_bytes(db: Connection, owner: str) -> int:
    """Of files and batches. Responses have what room those leave."""
    sums = (
        select(func.sum(table.c.bytes + ROW_BYTES)).where(table.c.owner == owner)
        for table in (files, batches)
    )
    return sum(int(db.scalar(query) or 0) for query in sums)
