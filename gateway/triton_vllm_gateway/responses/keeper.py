"""Stores responses as they end, with one transaction for all that end together."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass
from typing import Final

from sqlalchemy import Connection

from triton_vllm_gateway.responses import store
from triton_vllm_gateway.responses.store import NewResponse
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_gateway.store.database import Database, DatabaseAwayError
from triton_vllm_gateway.store.tables import Owner

logger: Final = logging.getLogger(__name__)

RECOUNT_SECONDS: Final = 10  # a count reads all of an owner's rows


@dataclass
class _Stored:
    bytes: int = 0
    counted_at: float = -math.inf


class ResponseKeeper:
    def __init__(self, database: Database, settings: GatewaySettings) -> None:
        self._database = database
        self._settings = settings
        self._waiting: list[tuple[NewResponse, asyncio.Future[bool]]] = []
        self._writer: asyncio.Task[None] | None = None
        self._stored: dict[Owner, _Stored] = {}

    @property
    def can_keep(self) -> bool:
        """Nobody waits for a database that is known to be away. Other writes find it back."""
        return self._settings.store_responses and self._database.can_write

    async def keep(self, response: NewResponse) -> bool:
        """Whether it is in the database now."""
        kept: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._waiting.append((response, kept))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all())
        return await asyncio.shield(kept)

    def recount(self, owner: Owner) -> None:
        self._stored.pop(owner, None)

    async def _write_all(self) -> None:
        while self._waiting:
            group, self._waiting = self._waiting, []
            outcomes = [False] * len(group)
            try:
                if self.can_keep:
                    outcomes = await self._database.write(self._add, [new for new, _ in group])
            except DatabaseAwayError:
                pass  # the database has logged it
            except Exception:
                logger.exception("responses could not be stored")
            for (_, kept), outcome in zip(group, outcomes, strict=True):
                kept.set_result(outcome)

    def _add(self, db: Connection, group: list[NewResponse]) -> list[bool]:
        outcomes, limit = [], self._settings.max_stored_bytes
        for new in group:
            stored = self._stored.setdefault(new.owner, _Stored())
            if time.monotonic() - stored.counted_at > RECOUNT_SECONDS:
                stored.bytes = store.stored_bytes(db, new.owner)
                stored.counted_at = time.monotonic()
                if stored.bytes >= limit:
                    logger.warning("a key's responses fill --max-stored-bytes, so no more are kept")
            size = store.add(db, new, self._settings.keep_seconds) if stored.bytes < limit else 0
            stored.bytes += size
            outcomes.append(bool(size))
        return outcomes
