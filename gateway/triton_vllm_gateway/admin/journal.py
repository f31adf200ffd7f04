"""Who changed what."""

import logging
import time
from typing import Any, Final

import sqlalchemy as sa
from sqlalchemy import Connection, insert, select

from triton_vllm_gateway.store.tables import METADATA, new_id, primary, required

logger: Final = logging.getLogger(__name__)

COMMAND_LINE: Final = "the command line"
"""Stands for the key of a change that was made in the database itself."""
_SHOWN: Final = 1000

changes: Final = sa.Table(
    "admin_changes",
    METADATA,
    primary("id", sa.Text),
    required("at", sa.Double),
    required("key", sa.Text),
    required("change", sa.Text),
)


def record(db: Connection, by: str, change: str) -> None:
    db.execute(insert(changes), {"id": new_id(""), "at": time.time(), "key": by, "change": change})
    logger.info("%s %s", by, change)


def show(db: Connection) -> dict[str, Any]:
    query = select(changes.c.at, changes.c.key, changes.c.change).order_by(changes.c.id.desc())
    return {"data": [row._asdict() for row in db.execute(query.limit(_SHOWN))]}
