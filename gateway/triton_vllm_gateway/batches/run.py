"""One batch, from wherever it stands to its end, for as long as this gateway has its lease."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

from sqlalchemy import Connection, Row

from triton_vllm_client.batch.running.ordering import Window, likeness_of_line
from triton_vllm_client.batch.running.runner import concurrency_for, run_rows
from triton_vllm_gateway.batches import files, store
from triton_vllm_gateway.batches.file_routes import read_file
from triton_vllm_gateway.batches.input_file import batch_error, numbered_lines, validate
from triton_vllm_gateway.batches.lines import (
    BatchContext,
    LineAnswerer,
    ModelChangedError,
    NumberedRequest,
)
from triton_vllm_gateway.batches.store import Lease, LeaseLostError, LineResult
from triton_vllm_gateway.keys.ring import KeyRing
from triton_vllm_gateway.keys.store import Key
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_gateway.store.database import Database, DatabaseAwayError
from triton_vllm_gateway.store.deployment import Deployment
from triton_vllm_gateway.store.listing import no_room
from triton_vllm_gateway.store.tables import Owner
from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.openai_batch import error_line, parse_request

_SAVED_AT_ONCE: Final = 512
SAVE_SECONDS: Final = 0.5
_UNANSWERED: Final = {
    "cancelled": ("batch_cancelled", "the batch was cancelled before this request was answered"),
    "expired": ("batch_expired", "the batch expired before this request was answered"),
    "failed": ("batch_failed", "the batch failed before this request was answered"),
}


def is_ending(batch: Row[Any]) -> bool:
    """Whether only its files are left to write, which takes neither its key nor a server."""
    return bool(batch.outcome or batch.cancelling_at or batch.expires_at <= time.time())


@dataclass
class BatchRun:
    database: Database
    deployment: Deployment
    keys: KeyRing
    lines: LineAnswerer
    settings: GatewaySettings
    lease: Lease
    _unsaved: list[LineResult] = field(default_factory=list)
    _errors: list[dict[str, Any]] = field(default_factory=list)
    _fingerprints: dict[str, str] = field(default_factory=dict)

    async def run(self) -> None:
        """If this raises, the lease runs out, and whoever takes it goes on from what was saved."""
        try:
            self._batch = await self.database.write(store.renew, self.lease)
            self._fingerprints |= self._batch.fingerprints or {}
            if not is_ending(self._batch) and not await self._answer_while_wanted():
                return await self._release()
            await self._decide()
            await self._give_up_on_the_rest()
            output, error = await self._write_file(False), await self._write_file(True)
            return await self.database.write(store.end, self.lease, output, error)
        except asyncio.CancelledError:  # the gateway is stopping
            with suppress(DatabaseAwayError, LeaseLostError):
                await self._release()
            raise

    async def _answer_while_wanted(self) -> bool:
        """False if the batch is no longer this gateway's to answer. It may be another's."""
        if not (key := await self._key()):
            return False
        if not self._batch.deployment:  # whoever begins a batch that is common to all must end it
            claim = {"deployment": self.deployment.name if self.database.is_default else ""}
            self._batch = await self.database.write(store.renew, self.lease, **claim)
        context = BatchContext(
            self._batch.id, key, self._fingerprints, {self._batch.model} - {None}
        )

        async def answer(alike: list[NumberedRequest]) -> None:
            results = await self.lines.answer(context, alike)
            self._unsaved.extend(results)

        async def save() -> bool:
            return await self._save_if_ours() and not (self._errors or is_ending(self._batch))

        # Its lines may name any model.
        models = self.deployment.catalog.models
        open_lines = concurrency_for(max((each.max_running for each in models), default=0))
        try:
            await run_rows(self._valid_lines(), answer, save, open_lines, SAVE_SECONDS)
        except ModelChangedError as change:
            with suppress(TritonVLLMError):
                await self.deployment.catalog.refresh()
            self._errors = [batch_error("model_changed", str(change))]
        return await self._save_if_ours()

    async def _save_if_ours(self) -> bool:
        if key := await self._key():
            await self._save()
        else:
            self._unsaved.clear()
        return key is not None

    async def _valid_lines(self) -> AsyncIterator[list[NumberedRequest]]:
        if not (batch := self._batch).in_progress_at:
            chunks = read_file(self.database, batch.input_file_id)
            total, self._errors = await validate(
                chunks, batch.endpoint, self.settings.max_body_bytes
            )
            if self._errors:
                return
            await self.database.write(
                store.renew, self.lease, total=total, in_progress_at=time.time()
            )
        window = Window[NumberedRequest]()
        async for number, line in self._unanswered():
            request = parse_request(line)
            for alike in window.add((number, request), likeness_of_line(request)):
                yield alike
            await asyncio.sleep(0)  # a window's worth would hold up the gateway's streams
        for alike in window.take():
            yield alike

    async def _key(self) -> Key | None:
        """None if it is unknown here, or another deployment has taken our server's address."""
        owner = await self.deployment.owner(self._batch.owner)
        is_ours = self._batch.deployment in owner.deployments
        return await self.keys.of_owner(self._batch.owner) if is_ours else None

    @property
    def _owner(self) -> Owner:
        deployment = self._batch.deployment
        return Owner(self._batch.owner, deployment, frozenset({deployment, ""}))

    async def _unanswered(self) -> AsyncIterator[tuple[int, bytes]]:
        answered = await self.database.read(store.answered_lines, self._batch.id)
        chunks = read_file(self.database, self._batch.input_file_id)
        async for number, line in numbered_lines(chunks, self.settings.max_body_bytes):
            if number not in answered:
                yield number, line

    async def _save(self) -> None:
        """It also renews the lease, and learns of a cancel."""
        results, fingerprints = self._unsaved.copy(), self._fingerprints.copy()
        self._unsaved.clear()

        def save(db: Connection) -> tuple[Row[Any], int]:
            batch = store.save(db, self.lease, results, fingerprints)
            return batch, files.stored_bytes(db, self._owner) if results else 0

        self._batch, stored = await self.database.write(save)
        if stored > self.settings.max_stored_bytes and self._lines_left():
            self._errors = [batch_error("storage_limit", no_room(self.settings).message)]

    def _lines_left(self) -> int:
        return int(self._batch.total - self._batch.completed - self._batch.failed)

    async def _decide(self) -> None:
        def decide(db: Connection) -> Row[Any]:
            if (batch := store.renew(db, self.lease)).outcome:
                return batch
            end = partial(store.renew, db, self.lease, unanswered=self._lines_left())
            if batch.cancelling_at:
                return end(outcome="cancelled")
            if batch.total and not self._lines_left():
                return store.renew(db, self.lease, outcome="completed", finalizing_at=time.time())
            outcome = "failed" if self._errors else "expired"
            return end(outcome=outcome, errors=self._errors)

        self._batch = await self.database.write(decide)

    async def _give_up_on_the_rest(self) -> None:
        if not self._lines_left():
            return
        why = _UNANSWERED[self._batch.outcome]
        async for number, line in self._unanswered():
            self._unsaved.append(
                LineResult(number, True, error_line(parse_request(line).custom_id, *why))
            )
            if len(self._unsaved) == _SAVED_AT_ONCE:
                await self._save()
        await self._save()

    async def _write_file(self, failed: bool) -> str | None:
        if not (self._batch.failed if failed else self._batch.completed):
            return None
        id, numbers = await self.database.write(files.begin, self._owner), itertools.count()
        last: int | None = 0
        while last is not None:
            copy = (self.lease, failed, last, id, next(numbers))
            last = await self.database.write(store.copy_results, *copy)
        return id

    async def _release(self) -> None:
        await self.database.write(
            store.release, self.lease, self._unsaved, self._fingerprints.copy()
        )
