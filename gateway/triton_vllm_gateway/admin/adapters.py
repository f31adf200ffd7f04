"""Uploaded adapters. Of each, the good version with the highest number serves."""

import time
from collections.abc import Iterable
from typing import Final, Literal, NamedTuple

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Connection, delete, insert, select, update

from triton_vllm_gateway.admin.journal import record
from triton_vllm_gateway.names import Uploaded
from triton_vllm_gateway.store.tables import (
    METADATA,
    Owner,
    deployment_column,
    new_id,
    primary,
    required,
)
from triton_vllm_protocol.errors import InvalidArgumentError, NotFoundError, UnavailableError
from triton_vllm_protocol.uploads import Wanted
from triton_vllm_protocol.values import brief

KEPT_VERSIONS: Final = 5
_ABANDONED_SECONDS: Final = 3600  # then an upload's gateway is taken for dead
_REMEMBERED_SECONDS: Final = 7 * 86_400  # so that a replica that was away drops it too

State = Literal["uploading", "on trial", "good", "gone"]

versions: Final = sa.Table(
    "adapter_versions",
    METADATA,
    primary("id", sa.Text),
    deployment_column(),
    required("model", sa.Text),
    required("name", sa.Text),
    required("number", sa.Integer),
    required("state", sa.Text),
    required("sizes", sa.JSON),
    required("key", sa.Text),
    required("changed_at", sa.Double),
)

pieces: Final = sa.Table(
    "adapter_pieces",
    METADATA,
    primary("version", sa.Text, sa.ForeignKey("adapter_versions.id", ondelete="CASCADE")),
    primary("file", sa.Text),
    primary("number", sa.Integer),
    required("data", sa.LargeBinary),
)


class Version(NamedTuple):
    id: str
    deployment: str
    model: str
    name: str
    number: int  # 0 unless it has been good
    state: State
    sizes: dict[str, int]  # by file
    key: str  # the name of the one that uploaded it
    changed_at: float


def load(db: Connection) -> list[Version]:
    """Oldest first."""
    query = select(versions).order_by(versions.c.number, versions.c.id)
    return [Version(*row) for row in db.execute(query)]


def newest(every: Iterable[Version]) -> list[Version]:
    """Of each adapter, the version that serves, or else the one that was removed last."""
    been_good = (each for each in every if each.number)
    ranked = sorted(
        been_good, key=lambda v: (True, v.number) if v.state == "good" else (False, v.changed_at)
    )
    return [*{(each.deployment, each.model, each.name): each for each in ranked}.values()]


def as_names(every: Iterable[Version]) -> list[Uploaded]:
    return [
        Uploaded(each.model, each.name, each.id if each.state == "good" else None, each.deployment)
        for each in newest(every)
    ]


def begin(
    db: Connection, by: str, owner: Owner, model: str, name: str, sizes: dict[str, int]
) -> Version:
    known = [each.deployment for each in _history(db, owner, model, name)]
    deployment = known[-1] if known else owner.deployment
    new = Version(new_id(""), deployment, model, name, 0, "uploading", sizes, by, time.time())
    db.execute(insert(versions), new._asdict())
    return new


def append(db: Connection, id: str, place: Wanted, data: bytes) -> None:
    row = {"version": id, "file": place.file, "number": place.piece, "data": data}
    db.execute(insert(pieces), row)


def piece(db: Connection, id: str, place: Wanted) -> bytes | None:
    where = (pieces.c.version == id, pieces.c.file == place.file, pieces.c.number == place.piece)
    data: bytes | None = db.scalar(select(pieces.c.data).where(*where))
    return data


def put_on_trial(db: Connection, new: Version) -> None:
    _advance(db, new, "uploading", state="on trial")


def promote(db: Connection, owner: Owner, new: Version) -> Version:
    history = _history(db, owner, new.model, new.name)
    number = max(each.number for each in history) + 1
    _advance(db, new, "on trial", state="good", number=number)
    good = [each.id for each in history if each.state == "good"]
    _drop(db, versions.c.id.in_(good[: 1 - KEPT_VERSIONS]))
    record(db, new.key, f"added version {number} of the adapter {new.model}:{new.name}")
    return new._replace(state="good", number=number)


def discard(db: Connection, new: Version) -> None:
    _drop(db, (versions.c.id == new.id) & (versions.c.state != "good"))


def roll_back(db: Connection, by: str, owner: Owner, model: str, name: str) -> Version:
    *earlier, current = _good(db, owner, model, name)
    if not earlier:
        raise InvalidArgumentError(
            f"the adapter {brief(name)} has no earlier version; remove it instead"
        )
    _drop(db, versions.c.id == current.id)
    steps = f"from version {current.number} to {earlier[-1].number}"
    record(db, by, f"rolled the adapter {model}:{name} back {steps}")
    return earlier[-1]


def remove(db: Connection, by: str, owner: Owner, model: str, name: str) -> None:
    _drop(db, versions.c.id.in_([each.id for each in _good(db, owner, model, name)]))
    record(db, by, f"removed the adapter {model}:{name}")


def sweep(db: Connection) -> None:
    """The pieces go a few at a time, or other writes would wait for long."""
    age, state = time.time() - versions.c.changed_at, versions.c.state
    _drop(db, state.in_(("uploading", "on trial")) & (age > _ABANDONED_SECONDS))
    place = (pieces.c.version, pieces.c.file, pieces.c.number)
    few = select(*place).join(versions).where(state == "gone").limit(64)
    db.execute(delete(pieces).where(sa.tuple_(*place).in_(few)))
    db.execute(delete(versions).where(state == "gone", age > _REMEMBERED_SECONDS))


def _history(db: Connection, owner: Owner, model: str, name: str) -> list[Version]:
    own = (each for each in load(db) if each.deployment in owner.deployments)
    return [each for each in own if (each.model, each.name) == (model, name)]


def _good(db: Connection, owner: Owner, model: str, name: str) -> list[Version]:
    if good := [each for each in _history(db, owner, model, name) if each.state == "good"]:
        return good
    raise NotFoundError(f"no adapter {brief(name)} has been uploaded")


def _advance(db: Connection, new: Version, before: State, **columns: object) -> None:
    change = update(versions).where(versions.c.id == new.id, versions.c.state == before)
    if not db.execute(change.values(changed_at=time.time(), **columns)).rowcount:
        raise UnavailableError("the upload took too long, and was given up")


def _drop(db: Connection, which: ColumnElement[bool]) -> None:
    db.execute(update(versions).where(which).values(state="gone", changed_at=time.time()))
