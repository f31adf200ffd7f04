"""From `--database` to SQLAlchemy's engine for SQLite or PostgreSQL."""

import os
import sqlite3
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Final

from sqlalchemy import URL, Engine, NullPool, QueuePool, create_engine, make_url
from sqlalchemy.exc import ArgumentError

CONNECTIONS: Final = 8
_WAIT_SECONDS: Final = 5
_POOL: Final[dict[str, Any]] = {
    "poolclass": QueuePool,
    "pool_size": CONNECTIONS,
    "max_overflow": 0,
    "pool_timeout": _WAIT_SECONDS,
}
POSTGRES_TIMEOUTS: Final = (
    f"SELECT set_config('lock_timeout', '{_WAIT_SECONDS}s', true), "
    f"set_config('idle_in_transaction_session_timeout', '{2 * _WAIT_SECONDS}s', true)"
)
"""So that a gateway whose machine is lost holds no row for long. They are set for each
transaction, since a connection pooler keeps nothing longer."""

_SQLITE_SETTINGS: Final = (
    "foreign_keys = ON",
    "secure_delete = ON",
    "temp_store = MEMORY",  # a container may have no writable /tmp
    f"journal_size_limit = {16 << 20}",
)


def parse_location(text: str) -> Path | URL:
    """Raises `ValueError`, whose message never quotes a URL, since that may hold a password."""
    if "://" not in text:
        return Path(text).expanduser().absolute()
    with suppress(ArgumentError, ValueError):
        url = make_url(text)
        if url.get_backend_name() in ("postgresql", "postgres"):
            return url
        if url.drivername == "sqlite" and url.database and url.database != ":memory:":
            return Path(url.database).absolute()
    raise ValueError("--database must be a file, or postgresql://USER:PASSWORD@HOST:PORT/NAME")


def postgres_engine(url: URL) -> Engine:
    usual = {"connect_timeout": str(_WAIT_SECONDS), "tcp_user_timeout": "15000"}
    url = url.set(drivername="postgresql+psycopg", query=usual | dict(url.query))
    try:
        return create_engine(url, hide_parameters=True, pool_pre_ping=True, **_POOL)
    except ImportError:
        raise ValueError(
            "PostgreSQL needs the extra `postgres`: pip install '.[postgres]'"
        ) from None


def sqlite_engine(file: Path) -> Engine:
    """It begins no transaction by itself, since a write must begin with its lock."""
    pool = {"poolclass": NullPool} if _is_read_only(file) else _POOL
    connect = partial(connect_sqlite, file)
    return create_engine("sqlite://", creator=connect, hide_parameters=True, **pool)


def connect_sqlite(file: Path) -> sqlite3.Connection:
    _create_privately(file)
    # SQLite cannot make its log on a read-only disk, and will not read without one unless told.
    frozen = "?immutable=1" * (_is_read_only(file) and not os.path.exists(f"{file}-wal"))
    db = sqlite3.connect(
        file.as_uri() + frozen,
        timeout=_WAIT_SECONDS,
        isolation_level=None,
        check_same_thread=False,
        uri=True,
    )
    for setting in _SQLITE_SETTINGS:
        db.execute(f"PRAGMA {setting}")
    with suppress(sqlite3.OperationalError):  # another connection is doing so just now
        db.execute("PRAGMA journal_mode = WAL")
    return db


def _is_read_only(file: Path) -> bool:
    return os.path.exists(file) and not os.access(file.parent, os.W_OK)


def _create_privately(file: Path) -> None:
    """Never opens a file that exists: closing it would drop this process's locks on it."""
    if not os.path.exists(file):
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.close(os.open(file, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
