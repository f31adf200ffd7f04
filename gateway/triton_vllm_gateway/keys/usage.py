"""Requests and tokens by day, key and model."""

import time
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any, Final

import sqlalchemy as sa
from sqlalchemy import Connection, func, select

from triton_vllm_gateway.store.tables import (
    METADATA,
    Owner,
    deployment_column,
    primary,
    required,
    upsert,
)

# Each run of a gateway writes its own totals, so a write that is repeated counts nothing twice.
usage: Final = sa.Table(
    "usage",
    METADATA,
    primary("day", sa.Date),
    primary("key", sa.Text),
    primary("model", sa.Text),
    primary("gateway", sa.Text),
    deployment_column(),
    required("requests", sa.BigInteger),
    required("prompt_tokens", sa.BigInteger),
    required("completion_tokens", sa.BigInteger),
)

LABELS: Final = ("day", "key", "model")
COUNTS: Final = ("requests", "prompt_tokens", "completion_tokens")


def save(
    db: Connection, gateway: str, deployment: str, totals: Mapping[tuple[date, str, str], list[int]]
) -> None:
    origin = {"gateway": gateway, "deployment": deployment}
    rows = [
        dict(zip(LABELS + COUNTS, (*row, *counts), strict=True), **origin)
        for row, counts in totals.items()
    ]
    db.execute(upsert(db, usage), rows)


def report(
    db: Connection, owner: Owner, start: date, end: date, equal: Sequence[tuple[str, str]]
) -> list[dict[str, Any]]:
    """`equal` pairs labels with the values that they must have."""
    labels = [usage.c[name] for name in LABELS]
    sums = [func.sum(usage.c[name]).cast(sa.BigInteger).label(name) for name in COUNTS]
    wanted = [usage.c.day.between(start, end), *(usage.c[name] == each for name, each in equal)]
    wanted.append(usage.c.deployment.in_(owner.deployments))
    query = select(*labels, *sums).where(*wanted).group_by(*labels).order_by(*labels)
    return [dict(zip(LABELS + COUNTS, row, strict=True)) for row in db.execute(query)]


def tokens_since(db: Connection, day: date, keys: Sequence[str]) -> dict[str, int]:
    """By key, in all deployments."""
    total = func.sum(usage.c.prompt_tokens + usage.c.completion_tokens)
    query = select(usage.c.key, total).where(usage.c.day >= day, usage.c.key.in_(keys))
    rows = db.execute(query.group_by(usage.c.key)).all() if keys else []
    return {key: int(tokens) for key, tokens in rows}


def today() -> date:
    """In UTC."""
    return date(1970, 1, 1) + timedelta(seconds=int(time.time()))
