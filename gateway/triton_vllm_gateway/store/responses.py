"""Stored responses. Each holds its whole conversation, so none depends on another."""

import time
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, select

from triton_vllm_gateway.store.rows import ROW_BYTES, stored_bytes
from triton_vllm_gateway.store.tables import responses, upsert


class StoredResponse(NamedTuple):
    input: bytes  # a JSON array of items
    response: bytes  # JSON, as its caller got it


def save(db: Connection, new: Mapping[tuple[str, str], StoredResponse], seconds: float) -> None:
    """`new` is by owner and id, oldest first."""
    rows = []
    for (owner, id), each in new.items():
        input, response = (zlib.compress(part, level=1) for part in each)
        size = len(input) + len(response) + ROW_BYTES
        row = {"owner": owner, "id": id, "bytes": size, "expires_at": time.time() + seconds}
        rows.append(row | {"input": input, "response": response})
    db.execute(upsert(db, responses), rows)


def find(db: Connection, owner: str, id: str) -> StoredResponse | None:
    query = select(responses.c.input, responses.c.response).filter_by(owner=owner, id=id)
    row = db.execute(query.where(responses.c.expires_at > time.time())).first()
    return StoredResponse(*map(zlib.decompress, row)) if row else None


def remove(db: Connection, owner: str, id: str) -> None:
    db.execute(delete(responses).filter_by(owner=owner, id=id))


def trim(db: Connection, owner: str, limit: int) -> None:
    """Drop the oldest, until all that the owner stores is within the limit."""
    expires_at = responses.c.expires_at
    with_newer = func.sum(responses.c.bytes).over(order_by=expires_at.desc()).label("bytes")
    sizes = select(expires_at, with_newer).where(responses.c.owner == owner).subquery()
    beyond = sizes.c.bytes > limit - stored_bytes(db, owner)
    if newest := db.scalar(select(func.max(sizes.c.expires_at)).where(beyond)):
        db.execute(delete(responses).where(responses.c.owner == owner, expires_at <= newest))


def sweep(db: Connection) -> None:
    db.execute(delete(responses).where(responses.c.expires_at <= time.time()))
