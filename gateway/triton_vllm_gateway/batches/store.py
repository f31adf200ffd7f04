"""Batches and their results.

One gateway at a time has a batch's lease, and each of its writes begins by renewing that. So a
gateway that was taken for dead can add nothing, and each line has one result.
"""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import msgspec
from sqlalchemy import Connection, Row, delete, func, insert, select, update

from triton_vllm_gateway.batches import files
from triton_vllm_gateway.batches.tables import batch_results, batches
from triton_vllm_gateway.store.tables import Owner, Page, new_id, read_page

LEASE_SECONDS: Final = 10
WINDOW_SECONDS: Final = 24 * 3600
_COUNTS: Final = ("total", "completed", "failed", "prompt_tokens", "completion_tokens")


class LeaseLostError(Exception):
    pass


class Lease(NamedTuple):
    batch_id: str
    token: str


class LineResult(NamedTuple):
    line: int
    failed: bool
    data: bytes
    model: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0


def create(db: Connection, **given: Any) -> Row[Any]:
    now, id = time.time(), new_id("batch_")
    times = {"created_at": now, "expires_at": now + WINDOW_SECONDS, "leased_until": now}
    size = len(msgspec.json.encode(given))
    db.execute(
        insert(batches), dict.fromkeys(_COUNTS, 0) | times | given | {"id": id, "bytes": size}
    )
    return _load(db, id)


def find(db: Connection, owner: Owner, id: str) -> Row[Any] | None:
    return db.execute(select(batches).where(batches.c.id == id, owner.owns(batches))).first()


def page(db: Connection, owner: Owner, which: Page) -> Sequence[Row[Any]]:
    return read_page(db, batches, which, owner.owns(batches))


def cancel_all(db: Connection, owner: str, /, **only: str) -> None:
    running = (batches.c.outcome.is_(None), batches.c.cancelling_at.is_(None))
    change = update(batches).filter_by(owner=owner, **only).where(*running)
    db.execute(change.values(cancelling_at=time.time()))


def remove(db: Connection, id: str) -> None:
    db.execute(delete(batches).where(batches.c.id == id))


def sweep(db: Connection, keep_seconds: float) -> None:
    db.execute(delete(batches).where(batches.c.ended_at <= time.time() - keep_seconds))


def unleased(db: Connection) -> Sequence[Row[Any]]:
    """The open batches that no gateway runs, oldest first."""
    free = (batches.c.ended_at.is_(None), batches.c.leased_until < time.time())
    return db.execute(select(batches).where(*free).order_by(batches.c.id)).all()


def running_by_owner(db: Connection) -> Counter[str]:
    held = (batches.c.ended_at.is_(None), batches.c.leased_until >= time.time())
    return Counter(db.scalars(select(batches.c.owner).where(*held)))


def take(db: Connection, id: str) -> Lease | None:
    now, token = time.time(), secrets.token_hex(8)
    free = (batches.c.id == id, batches.c.ended_at.is_(None), batches.c.leased_until < now)
    change = update(batches).where(*free).values(lease=token, leased_until=now + LEASE_SECONDS)
    return Lease(id, token) if db.execute(change).rowcount else None


def renew(db: Connection, lease: Lease, /, **changes: Any) -> Row[Any]:
    held = update(batches).where(batches.c.id == lease.batch_id, batches.c.lease == lease.token)
    longer = {"leased_until": time.time() + LEASE_SECONDS}
    if not db.execute(held.values(longer | changes)).rowcount:
        raise LeaseLostError
    return _load(db, lease.batch_id)


def release(
    db: Connection, lease: Lease, results: Sequence[LineResult], fingerprints: dict[str, str]
) -> None:
    save(db, lease, results, fingerprints)
    renew(db, lease, lease=None, leased_until=time.time())


def save(
    db: Connection, lease: Lease, results: Sequence[LineResult], fingerprints: dict[str, str]
) -> Row[Any]:
    failed = sum(each.failed for each in results)
    gains = {
        "completed": len(results) - failed,
        "failed": failed,
        "prompt_tokens": sum(each.prompt_tokens for each in results),
        "completion_tokens": sum(each.completion_tokens for each in results),
        "bytes": sum(len(each.data) for each in results),
    }
    model = func.coalesce(batches.c.model, next((e.model for e in results if not e.failed), None))
    changes: dict[str, Any] = {name: batches.c[name] + gains[name] for name in gains}
    changes |= {"fingerprints": fingerprints} if results else {}
    batch = renew(db, lease, model=model, **changes)
    if results:
        rows = [{"batch_id": lease.batch_id, **each._asdict()} for each in results]
        db.execute(insert(batch_results), rows)
    return batch


def answered_lines(db: Connection, id: str) -> set[int]:
    return set(db.scalars(select(batch_results.c.line).where(batch_results.c.batch_id == id)))


def copy_results(
    db: Connection, lease: Lease, failed: bool, after: int, file_id: str, number: int
) -> int | None:
    """Make a file's next chunk of the results past a line. Returns its last line, if any."""
    renew(db, lease)
    results = batch_results.c
    wanted = (results.batch_id == lease.batch_id, results.failed == failed, results.line > after)
    sizes = select(results.line, func.length(results.data)).where(*wanted).order_by(results.line)
    last, total = None, 0
    for line, size in db.execute(sizes.limit(1000)).all():
        if total < files.CHUNK_BYTES:
            last, total = line, total + size
    if last is not None:
        query = select(results.data).where(*wanted, results.line <= last).order_by(results.line)
        files.append(db, file_id, number, b"".join(db.scalars(query)))
    return last


def end(db: Connection, lease: Lease, output: str | None, error: str | None) -> None:
    """Its files appear, and its results go, at once."""
    batch = renew(db, lease, ended_at=time.time(), output_file_id=output, error_file_id=error)
    for kind, id in (("output", output), ("error", error)):
        if id:
            files.finish(db, id, f"{batch.id}_{kind}.jsonl", "batch_output", batch.output_seconds)
    db.execute(delete(batch_results).where(batch_results.c.batch_id == batch.id))
    renew(db, lease, bytes=len(msgspec.json.encode([batch.metadata, batch.errors])))


def _load(db: Connection, id: str) -> Row[Any]:
    return db.execute(select(batches).where(batches.c.id == id)).one()
