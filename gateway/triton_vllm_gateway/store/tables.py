"""What stored things have in common: their columns, owners, ids and pages.

A change to a table needs a migration. Times are seconds since 1970. An `owner` is a `Key.owner`.
A row with an empty `deployment` is common to all the gateways of its database.
"""

import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Final, NamedTuple

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    MetaData,
    Row,
    Table,
    Text,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite

METADATA: Final = MetaData()

required = partial(Column, nullable=False)
primary = partial(Column, primary_key=True)
deployment_column = partial(required, "deployment", Text, server_default="")
ROW_BYTES: Final = 1024
"""What a file, a batch or a response counts for beside its content, so that none is free."""


class Owner(NamedTuple):
    """One key in one deployment."""

    key: str  # a `Key.owner`
    deployment: str  # that its new rows get
    deployments: frozenset[str]  # those whose rows are its own

    @property
    def columns(self) -> dict[str, str]:
        return {"owner": self.key, "deployment": self.deployment}

    def owns(self, table: Table) -> ColumnElement[bool]:
        return (table.c.owner == self.key) & table.c.deployment.in_(self.deployments)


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
    owned = (t for t in METADATA.tables.values() if "id" in t.c and "deployment" in t.c)
    names = (select(table.c.deployment).distinct() for table in owned)
    return {name for query in names for name in db.scalars(query)}


def insert_new(db: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An insert that leaves a row with the same primary key as it is."""
    return _insert(db, table).on_conflict_do_nothing()


def _insert(db: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    return sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)


def upsert(db: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An insert that replaces the row with the same primary key."""
    insert = _insert(db, table)
    rest = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=rest)
