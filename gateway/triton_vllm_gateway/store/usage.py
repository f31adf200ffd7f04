"""Requests and tokens by day, key and model."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, Final

from sqlalchemy import BigInteger, Connection, func, select

from triton_vllm_gateway.store.rows import Owner
from triton_vllm_gateway.store.tables import upsert, usage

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
    sums = [func.sum(usage.c[name]).cast(BigInteger).label(name) for name in COUNTS]
    wanted = [usage.c.day.between(start, end), *(usage.c[name] == each for name, each in equal)]
    wanted.append(usage.c.deployment.in_(owner.reaches))
    query = select(*labels, *sums).where(*wanted).group_by(*labels).order_by(*labels)
    return [dict(zip(LABELS + COUNTS, row, strict=True)) for row in db.execute(query)]
