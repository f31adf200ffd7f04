"""What stored things have in common: their owners, their ids and their pages."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Table, func, select

from triton_vllm_gateway.store.tables import batches, files, responses

ROW_BYTES: Final = 1024
"""What a file, a batch or a response counts for beside its content, so that none is free."""


class Owner(NamedTuple):
    """One key in one deployment."""

    key: str  # a `Key.owner`
    deployment: str  # that its new rows get
    reaches: frozenset[str]  # the deployments whose rows are its own

    @property
    def columns(self) -> dict[str, str]:
        return {"owner": self.key, "deployment": self.deployment}

    def owns(self, table: Table) -> ColumnElement[bool]:
        return (table.c.owner == self.key) & table.c.deployment.in_(self.reaches)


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


def deployments(db: Connection) -> set[str]:
    """Those that have stored something."""
    names = (select(table.c.deployment).distinct() for table in (files, batches, responses))
    return {name for query in names for name in db.scalars(query)}


def stored_bytes(db: Connection, owner: Owner) -> int:
    """Of files and batches."""
    sums = (
        select(func.sum(table.c.bytes + ROW_BYTES)).where(owner.owns(table))
        for table in (files, batches)
    )
    return sum(int(db.scalar(query) or 0) for query in sums)
