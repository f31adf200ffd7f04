"""Named API keys. Only a key's SHA-256 digest is stored."""

import hashlib
import secrets
import time
from collections.abc import Iterable
from typing import Final, NamedTuple

import msgspec
import sqlalchemy as sa
from sqlalchemy import Connection, case, select, update

from triton_vllm_gateway.batches import store as batches
from triton_vllm_gateway.store.tables import METADATA, primary, required, upsert
from triton_vllm_protocol.errors import InvalidArgumentError, NotFoundError
from triton_vllm_protocol.values import brief, suggest

keys: Final = sa.Table(
    "api_keys",
    METADATA,
    primary("name", sa.Text),
    required("digest", sa.LargeBinary),
    required("owner", sa.Text),
    required("admin", sa.Boolean),
    required("models", sa.JSON),
    required("weight", sa.Integer),
    sa.Column("cache_group", sa.Text),
    sa.Column("requests_per_minute", sa.BigInteger),
    sa.Column("tokens_per_minute", sa.BigInteger),
    required("requests_full_at", sa.Double),
    required("tokens_full_at", sa.Double),
    required("created_at", sa.Double),
    sa.Column("revoked_at", sa.Double),
)


class Key(msgspec.Struct, frozen=True):
    name: str
    owner: str  # of what it stores. A later key of the same name is another owner
    admin: bool = False
    models: tuple[str, ...] = ()  # none means all
    weight: int = 1
    cache_group: str | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    requests_full_at: float = 0.0  # when that allowance is whole again, as all gateways have told
    tokens_full_at: float = 0.0
    created_at: float = 0.0
    revoked_at: float | None = None


ANONYMOUS: Final = Key("anonymous", owner="", admin=True)
"""Everyone, while no key is needed."""


class Spending(NamedTuple):
    """What one gateway has lately taken from an allowance, as the seconds that refill it."""

    owner: str
    unit: str  # "requests" or "tokens"
    since: float
    seconds: float


def digest_of(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def add(db: Connection, key: Key) -> str:
    """Returns the secret."""
    if db.scalar(select(keys.c.name).where(keys.c.name == key.name, keys.c.revoked_at.is_(None))):
        raise InvalidArgumentError(f"there is a key {brief(key.name)} already; revoke it first")
    secret = f"sk-{secrets.token_hex(24)}"
    row = msgspec.structs.asdict(key) | {"created_at": time.time()}
    db.execute(upsert(db, keys), row | {"digest": digest_of(secret.encode())})
    return secret


def revoke(db: Connection, name: str) -> None:
    """Its row stays, so that keys stay required."""
    known = {key.name: key for key in load(db).values()}
    if name not in known:
        raise NotFoundError(f"there is no key {brief(name)}{suggest(name, known)}")
    revoked_at = known[name].revoked_at or time.time()
    db.execute(update(keys).where(keys.c.name == name).values(revoked_at=revoked_at))
    batches.cancel_all(db, known[name].owner)


def load(db: Connection) -> dict[bytes, Key]:
    """All keys by their digests, revoked or not."""
    rows = db.execute(select(keys).order_by(keys.c.name))
    return {row.digest: msgspec.convert(row, Key, from_attributes=True) for row in rows}


def spend(db: Connection, spendings: Iterable[Spending]) -> None:
    for each in sorted(spendings):  # in one order, or two gateways could deadlock
        full_at = keys.c[f"{each.unit}_full_at"]
        later = case((full_at > each.since, full_at), else_=each.since) + each.seconds
        db.execute(update(keys).where(keys.c.owner == each.owner).values({full_at: later}))
