"""Keeps responses without making their callers wait for the database."""

import asyncio
from collections import Counter
from typing import Final

from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_gateway.store import responses
from triton_vllm_gateway.store.database import Database, DatabaseAwayError
from triton_vllm_gateway.store.responses import StoredResponse
from triton_vllm_gateway.store.rows import ROW_BYTES

MAX_UNSAVED_BYTES: Final = 64 << 20
_PAUSES: Final = (0.1, 0.4)  # another gateway may be saving it just now


class ResponseKeeper:
    def __init__(self, database: Database, settings: GatewaySettings) -> None:
        self.due = asyncio.Event()
        self._database = database
        self._settings = settings
        self._unsaved: dict[tuple[str, str], StoredResponse] = {}
        self._unsaved_bytes = 0
        self._untrimmed = Counter[str]()  # bytes, by owner
        self._saving = asyncio.Lock()
        self._is_failing = False

    @property
    def can_keep(self) -> bool:
        has_room = self._unsaved_bytes < MAX_UNSAVED_BYTES and not self._is_failing
        return self._settings.store_responses and has_room

    def keep(self, owner: str, id: str, stored: StoredResponse) -> None:
        self._unsaved[owner, id] = stored
        self._unsaved_bytes += (size := sum(map(len, stored)) + ROW_BYTES)
        # A trim reads all of an owner's rows, so it follows only the first and each hundredth part.
        self._untrimmed[owner] += size if owner in self._untrimmed else self._limit
        self.due.set()

    async def find(self, owner: str, id: str) -> StoredResponse | None:
        if stored := self._unsaved.get((owner, id)):
            return stored
        for pause in _PAUSES:
            if stored := await self._database.read(responses.find, owner, id):
                return stored
            await asyncio.sleep(pause)
        return await self._database.read(responses.find, owner, id)

    async def remove(self, owner: str, id: str) -> None:
        await self.save()
        await self._database.write(responses.remove, owner, id)

    async def save(self) -> None:
        async with self._saving:
            if not (saving := self._unsaved.copy()):
                return
            size = self._unsaved_bytes
            try:
                await self._database.write(responses.save, saving, self._settings.keep_seconds)
            except DatabaseAwayError:
                self._is_failing = True
                raise
            self._is_failing = False
            self._unsaved_bytes -= size
            self._unsaved = {k: v for k, v in self._unsaved.items() if saving.get(k) is not v}
            for owner in {owner for owner, _ in saving}:
                if self._untrimmed[owner] >= self._limit / 100:
                    self._untrimmed[owner] = 0
                    await self._database.write(responses.trim, owner, self._limit)

    @property
    def _limit(self) -> int:
        return self._settings.max_stored_bytes
