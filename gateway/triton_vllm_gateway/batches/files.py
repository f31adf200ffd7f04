"""Files, in chunks. One is seen only from when it is whole until it expires."""

import time
from collections.abc import Sequence
from typing import Any, Final

from sqlalchemy import ColumnElement, Connection, Row, delete, func, insert, select, update

from triton_vllm_gateway.batches.tables import batches, file_chunks, files
from triton_vllm_gateway.store.tables import ROW_BYTES, Owner, Page, new_id, read_page

CHUNK_BYTES: Final = 256 << 10
_UNFINISHED_SECONDS: Final = 3600  # then its writer is taken for dead


def begin(db: Connection, owner: Owner) -> str:
    now, id = time.time(), new_id("file-")
    blank = {"filename": "", "purpose": "", "bytes": 0, "is_whole": False}
    times = {"created_at": now, "expires_at": now + _UNFINISHED_SECONDS}
    db.execute(insert(files), {"id": id, **owner.columns, **blank, **times})
    return id


def append(db: Connection, id: str, number: int, data: bytes) -> None:
    db.execute(insert(file_chunks), {"file_id": id, "number": number, "data": data})
    expires_at = time.time() + _UNFINISHED_SECONDS
    grown = {"bytes": files.c.bytes + len(data), "expires_at": expires_at}
    db.execute(update(files).where(files.c.id == id).values(grown))


def finish(db: Connection, id: str, filename: str, purpose: str, seconds: float) -> Row[Any]:
    now = time.time()
    whole = {"is_whole": True, "created_at": now, "expires_at": now + seconds}
    change = update(files).where(files.c.id == id).values(filename=filename, purpose=purpose)
    db.execute(change.values(whole))
    return db.execute(select(files).where(files.c.id == id)).one()


def find(db: Connection, owner: Owner, id: str) -> Row[Any] | None:
    return db.execute(select(files).where(files.c.id == id, *_seen_by(owner))).first()


def page(db: Connection, owner: Owner, which: Page, purpose: str | None) -> Sequence[Row[Any]]:
    of_purpose = [files.c.purpose == purpose] if purpose else []
    return read_page(db, files, which, *_seen_by(owner), *of_purpose)


def chunk(db: Connection, id: str, number: int) -> bytes | None:
    place = (file_chunks.c.file_id == id, file_chunks.c.number == number)
    data: bytes | None = db.scalar(select(file_chunks.c.data).where(*place))
    return data


def remove(db: Connection, id: str) -> None:
    db.execute(update(files).where(files.c.id == id).values(expires_at=0))
    sweep(db, files.c.id == id)


def sweep(db: Connection, *only: ColumnElement[bool]) -> None:
    """An expired file stays, unseen, while a batch still reads it."""
    in_use = select(batches.c.input_file_id).where(batches.c.ended_at.is_(None))
    expired = (files.c.expires_at <= time.time(), files.c.id.not_in(in_use), *only)
    few = select(files.c.id).where(*expired).limit(8)  # or other writes would wait for long
    db.execute(delete(files).where(files.c.id.in_(few)))


def _seen_by(owner: Owner) -> list[ColumnElement[bool]]:
    return [owner.owns(files), files.c.is_whole, files.c.expires_at > time.time()]


def stored_bytes(db: Connection, owner: Owner) -> int:
    """Of files and batches."""
    sums = (select(func.sum(t.c.bytes + ROW_BYTES)).where(owner.owns(t)) for t in (files, batches))
    return sum(int(db.scalar(query) or 0) for query in sums)
