"""Named API keys. Only a key's SHA-256 digest is stored."""

import hashlib
import time
from collections.abc import Iterable
from datetime import date
from typing import Any, Final, NamedTuple

import msgspec
import sqlalchemy as sa
from sqlalchemy import Connection, case, select, update

from triton_vllm_gateway.keys import usage
from triton_vllm_gateway.store.tables import METADATA, primary, required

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
    sa.Column("tokens_per_month", sa.BigInteger),
    sa.Column("expires_at", sa.Double),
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
    tokens_per_month: int | None = None
    expires_at: float | None = None
    requests_full_at: float = 0.0  # when that allowance is whole again, as all gateways have told
    tokens_full_at: float = 0.0
    created_at: float = 0.0
    revoked_at: float | None = None
    month: date = date.min  # its first day
    month_tokens: int = 0  # what all gateways have written of that month's usage

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()

    @property
    def manages(self) -> bool:
        """Whether it may use the `/admin` routes, which nobody may without a key."""
        return self.admin and self is not ANONYMOUS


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


def load(db: Connection) -> dict[bytes, Key]:
    """All keys by their digests, revoked or not."""
    rows = db.execute(select(keys).order_by(keys.c.name)).all()
    month = usage.today().replace(day=1)
    used = usage.tokens_since(db, month, [row.name for row in rows if row.tokens_per_month])
    loaded = {}
    for row in rows:
        fields: dict[str, Any] = row._asdict() | {"models": tuple(row.models)}
        digest = fields.pop("digest")
        loaded[digest] = Key(**fields, month=month, month_tokens=used.get(row.name, 0))
    return loaded


def spend(db: Connection, spendings: Iterable[Spending]) -> None:
    for each in sorted(spendings):  # in one order, or two gateways could deadlock
        full_at = keys.c[f"{each.unit}_full_at"]
        later = case((full_at > each.since, full_at), else_=each.since) + each.seconds
        db.execute(update(keys).where(keys.c.owner == each.owner).values({full_at: later}))
