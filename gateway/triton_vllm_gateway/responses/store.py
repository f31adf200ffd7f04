"""Stored responses. Each holds its own turn, and names the one before it.

A deleted or expired response is unseen at once. Its row stays while a later one needs its turn.
"""

import time
import zlib
from collections.abc import Collection
from itertools import islice
from typing import Final, NamedTuple

import sqlalchemy as sa
from msgspec import Raw
from msgspec.json import encode
from sqlalchemy import ColumnElement, Connection, Update, delete, func, literal, select, update

from triton_vllm_gateway.store.tables import (
    METADATA,
    ROW_BYTES,
    Owner,
    deployment_column,
    insert_new,
    primary,
    required,
)

_AT_A_TIME: Final = 500

responses: Final = sa.Table(
    "responses",
    METADATA,
    primary("owner", sa.Text),
    primary("id", sa.Text),
    required("bytes", sa.BigInteger),
    required("expires_at", sa.Double, index=True),
    deployment_column(),
    sa.Column("previous_id", sa.Text),  # the response whose conversation comes before `input`
    required("successors", sa.Integer, server_default="0"),  # those that name it so
    required("conversation_bytes", sa.BigInteger, server_default="0"),  # unpacked, up to its end
    required("input", sa.LargeBinary),
    required("response", sa.LargeBinary),
    sa.Index("ix_responses_by_age", "owner", "expires_at", "bytes"),
)


response_items: Final = sa.Table(
    "response_items",
    METADATA,
    primary("owner", sa.Text),
    primary("id", sa.Text),
    required("response_id", sa.Text),  # whose output has it
    sa.ForeignKeyConstraint(
        ["owner", "response_id"], ["responses.owner", "responses.id"], ondelete="CASCADE"
    ),
    sa.Index("ix_response_items_by_response", "owner", "response_id"),
)


class Turn(NamedTuple):
    input: bytes  # a JSON array of the items that are new in it
    response: bytes  # JSON, as its caller got it


class NewResponse(NamedTuple):
    owner: Owner
    id: str
    input: list[Raw]  # the whole conversation before it
    previous_id: str | None
    inherited: int  # how many of those items are the previous response's conversation
    response: bytes
    item_ids: list[str]  # of its output


def add(db: Connection, new: NewResponse, seconds: float) -> int:
    """Returns the bytes that it takes, or 0 if its id is another's."""
    previous = update(responses).filter_by(owner=new.owner.key, id=new.previous_id)
    follows = new.previous_id and db.execute(_with_more_successors(previous, 1)).rowcount
    own_input = encode(new.input[new.inherited if follows else 0 :])  # it may have gone meanwhile
    input, response = (zlib.compress(part, level=1) for part in (own_input, new.response))
    size = len(input) + len(response) + ROW_BYTES
    row = new.owner.columns | {
        "id": new.id,
        "bytes": size,
        "expires_at": time.time() + seconds,
        "previous_id": new.previous_id if follows else None,
        "conversation_bytes": sum(map(len, new.input)) + len(new.response),
        "input": input,
        "response": response,
    }
    if not db.scalar(insert_new(db, responses).returning(responses.c.id), row):
        if follows:
            db.execute(_with_more_successors(previous, -1))
        return 0
    if items := [{"owner": new.owner.key, "id": e, "response_id": new.id} for e in new.item_ids]:
        db.execute(insert_new(db, response_items), items)
    return size


def find(db: Connection, owner: Owner, id: str) -> bytes | None:
    packed = db.scalar(select(responses.c.response).where(responses.c.id == id, _seen_by(owner)))
    return zlib.decompress(packed) if packed else None


def conversation_bytes(db: Connection, owner: Owner, id: str) -> int | None:
    query = select(responses.c.conversation_bytes).where(responses.c.id == id, _seen_by(owner))
    size: int | None = db.scalar(query)
    return size


def conversation(db: Connection, owner: Owner, id: str) -> list[Turn]:
    """The turns that end with this response's, oldest first. None if there is no such."""
    place = (responses.c.id, responses.c.previous_id)
    last = select(*place, literal(0).label("age")).where(responses.c.id == id, _seen_by(owner))
    chain = last.cte(recursive=True)
    of_key = responses.c.owner == owner.key
    chain = chain.union_all(
        select(*place, chain.c.age + 1).where(of_key, responses.c.id == chain.c.previous_id)
    )
    turns = select(responses.c.input, responses.c.response).order_by(chain.c.age.desc())
    rows = db.execute(turns.where(of_key, responses.c.id == chain.c.id))
    return [Turn(*map(zlib.decompress, row)) for row in rows]


def holders(db: Connection, owner: Owner, item_ids: Collection[str]) -> dict[str, str]:
    """By item, the response whose output has it."""
    query = select(response_items.c.id, responses.c.id).join(responses).where(_seen_by(owner))
    query = query.where(response_items.c.owner == owner.key)
    ids, found = iter(item_ids), dict[str, str]()
    while some := list(islice(ids, _AT_A_TIME)):
        rows = db.execute(query.where(response_items.c.id.in_(some)))
        found.update((item, response) for item, response in rows)
    return found


def stored_bytes(db: Connection, owner: Owner) -> int:
    return int(db.scalar(select(func.sum(responses.c.bytes)).where(owner.owns(responses))) or 0)


def remove(db: Connection, owner: Owner, id: str) -> bool:
    found = update(responses).where(responses.c.id == id, _seen_by(owner))
    if not db.execute(found.values(expires_at=0)).rowcount:
        return False
    sweep(db, responses.c.owner == owner.key, responses.c.id == id)
    return True


def sweep(db: Connection, *only: ColumnElement[bool]) -> None:
    """Drops what is unseen and that nothing follows, and then what that has set free."""
    unneeded = (responses.c.expires_at <= time.time(), responses.c.successors == 0)
    dropping = delete(responses).where(*unneeded).returning(*responses.c["owner", "previous_id"])
    dropped = list(db.execute(dropping.where(*only)))
    while dropped:
        owner, id = dropped.pop()
        if id is not None:
            previous = (responses.c.owner == owner, responses.c.id == id)
            db.execute(_with_more_successors(update(responses).where(*previous), -1))
            dropped += db.execute(dropping.where(*previous))


def _with_more_successors(change: Update, count: int) -> Update:
    return change.values(successors=responses.c.successors + count)


def _seen_by(owner: Owner) -> ColumnElement[bool]:
    return owner.owns(responses) & (responses.c.expires_at > time.time())
