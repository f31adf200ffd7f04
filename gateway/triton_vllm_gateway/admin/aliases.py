"""Stored aliases."""

from typing import Final

import sqlalchemy as sa
from sqlalchemy import Connection, delete, select

from triton_vllm_gateway.admin.journal import record
from triton_vllm_gateway.names import Alias
from triton_vllm_gateway.store.tables import METADATA, Owner, primary, required, upsert
from triton_vllm_protocol.errors import NotFoundError
from triton_vllm_protocol.values import brief

aliases: Final = sa.Table(
    "aliases",
    METADATA,
    primary("name", sa.Text),
    required("targets", sa.JSON),
    required("fallbacks", sa.JSON),
    primary("deployment", sa.Text),
)


def load(db: Connection) -> list[Alias]:
    """A deployment's own come after those that are common, and so outrank them."""
    rows = db.execute(select(aliases).order_by(aliases.c.deployment, aliases.c.name))
    return [Alias(*row) for row in rows]


def put(db: Connection, by: str, owner: Owner, alias: Alias) -> None:
    own = aliases.c.deployment.in_(owner.deployments - {""})
    db.execute(delete(aliases).where(aliases.c.name == alias.name, own))
    db.execute(upsert(db, aliases), alias._asdict() | {"deployment": owner.deployment})
    shares = [f"{name}={weight}" for name, weight in alias.targets.items()]
    words = " ".join([*shares, *(f"or {name}" for name in alias.fallbacks)])
    record(db, by, f"set the alias {alias.name} to {words}")


def remove(db: Connection, by: str, owner: Owner, name: str) -> None:
    own = aliases.c.deployment.in_(owner.deployments)
    if not db.execute(delete(aliases).where(aliases.c.name == name, own)).rowcount:
        raise NotFoundError(f"there is no stored alias {brief(name)}")
    record(db, by, f"removed the alias {name}")
