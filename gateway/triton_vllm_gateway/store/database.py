"""Runs the store's functions, each in a transaction on a thread."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Concatenate, Final, ParamSpec, TypeVar

import anyio.to_thread
import platformdirs
from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from triton_vllm_gateway.store import engines, migrations
from triton_vllm_protocol.errors import UnavailableError

logger: Final = logging.getLogger(__name__)

ANSWER_SECONDS: Final = 10
FAULTS: Final = (SQLAlchemyError, OSError, migrations.SchemaError)

_P = ParamSpec("_P")
_T = TypeVar("_T")
_migrating: Final = threading.Lock()  # Alembic keeps its context in a global


class DatabaseAwayError(UnavailableError):
    pass


def data_folder() -> Path:
    return platformdirs.user_data_path("triton-vllm", appauthor=False)


class Database:
    def __init__(self, location: str | None) -> None:
        """Opens nothing yet. Raises `ValueError` for a location that can never work."""
        default = data_folder() / "gateway.db"
        place = engines.parse_location(location) if location else default.absolute()
        self.file = place if isinstance(place, Path) else None
        self.is_default = place == default.absolute()
        self._name = str(place if isinstance(place, Path) else place.set(query={}))  # no password
        self._engine = (
            engines.sqlite_engine(place)
            if isinstance(place, Path)
            else engines.postgres_engine(place)
        )
        self._is_open = False
        self._threads = anyio.CapacityLimiter(engines.CONNECTIONS)
        self._faults: dict[str, str] = {}

    @property
    def exists(self) -> bool:
        """Whoever only looks for work asks this first, so that a file is made at first need."""
        return self._is_open or self.file is None or os.path.exists(self.file)

    @property
    def is_up(self) -> bool:
        """Whether the last read and the last write succeeded."""
        return not self._faults

    @property
    def can_write(self) -> bool:
        """Whether the last write succeeded."""
        return "write" not in self._faults

    async def read(
        self, query: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **more: _P.kwargs
    ) -> _T:
        return await self._run("read", lambda db: query(db, *args, **more))

    async def write(
        self, change: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **more: _P.kwargs
    ) -> _T:
        """A write that fails or is cancelled may yet take place, as a whole."""
        return await self._run("write", lambda db: change(db, *args, **more))

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[Connection]:
        """For code without an event loop. Raises one of `FAULTS`."""
        if not self._is_open:
            self._open()
        with self._begin(writes) as db:
            yield db

    def explain(self, fault: Exception) -> str:
        cause = str(getattr(fault, "orig", fault)) or f"no answer in {ANSWER_SECONDS} seconds"
        return f"the database {self._name}: {cause.splitlines()[0]}"

    def close(self) -> None:
        self._engine.dispose()

    def _open(self) -> None:
        with self._begin(writes=False) as db:
            is_current = migrations.is_current(db)
        if not is_current:
            with _migrating, self._begin(writes=True) as db:
                migrations.upgrade(db)
        self._is_open = True

    @contextmanager
    def _begin(self, writes: bool) -> Iterator[Connection]:
        with self._engine.begin() as db:
            if self.file:
                db.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            else:
                db.exec_driver_sql(engines.POSTGRES_TIMEOUTS)
            yield db

    async def _run(self, verb: str, work: Callable[[Connection], _T]) -> _T:
        def run() -> _T:
            with self.transaction(writes=verb == "write") as db:
                return work(db)

        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                # Unlike asyncio's, a thread of AnyIO's that hangs does not hold up the exit.
                result = await anyio.to_thread.run_sync(
                    run, abandon_on_cancel=True, limiter=self._threads
                )
        except FAULTS as fault:
            if self._faults.get(verb) != (cause := self.explain(fault)):
                logger.warning("cannot %s %s", verb, cause)
            self._faults[verb] = cause
            raise DatabaseAwayError(f"the gateway cannot {verb} its database") from fault
        if self._faults.pop(verb, None):
            logger.info("can %s the database again", verb)
        return result
