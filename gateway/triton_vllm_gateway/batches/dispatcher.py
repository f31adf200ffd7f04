"""Finds the batches that no gateway runs, and runs as many as this one should."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final

from sqlalchemy import Row

from triton_vllm_gateway.batches import store
from triton_vllm_gateway.batches.lines import LineAnswerer
from triton_vllm_gateway.batches.run import BatchRun, is_ending
from triton_vllm_gateway.batches.store import Lease, LeaseLostError
from triton_vllm_gateway.keys.ring import KeyRing
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_gateway.store.database import Database, DatabaseAwayError
from triton_vllm_gateway.store.deployment import Deployment

logger: Final = logging.getLogger(__name__)

MAX_RUNNING: Final = 16
MAX_RUNNING_A_KEY: Final = 2
GRACE_SECONDS: Final = 30
"""How long a batch that was made for other weights is left for a gateway that has them."""


def awaited_by(batch: Row[Any], running: Counter[str]) -> str | None:
    """What a batch waits for, if no gateway runs it. `running` counts the others by owner."""
    if batch.ended_at or is_ending(batch) or batch.leased_until >= time.time():
        return None
    if (own := running[batch.owner]) >= MAX_RUNNING_A_KEY:
        return f"one of this key's {own} running batches to end"
    if running.total() >= MAX_RUNNING:
        return f"one of the {running.total()} running batches to end"
    return "a gateway that has its models"


@dataclass
class BatchDispatcher:
    database: Database
    deployment: Deployment
    keys: KeyRing
    lines: LineAnswerer
    settings: GatewaySettings
    due: asyncio.Event = field(default_factory=asyncio.Event)
    running: dict[asyncio.Task[None], str] = field(default_factory=dict)  # with their owners

    def wake(self) -> None:
        self.due.set()

    async def take_work(self) -> None:
        if not self.database.exists:
            return
        for batch in await self.database.read(store.unleased):
            if await self._may_run(batch) and (
                lease := await self.database.write(store.take, batch.id)
            ):
                task = asyncio.create_task(self._run(lease))
                self.running[task] = batch.owner
                task.add_done_callback(self.running.pop)

    async def stop(self) -> None:
        for task in self.running:
            task.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)

    async def _may_run(self, batch: Row[Any]) -> bool:
        owners = Counter(self.running.values())
        if is_ending(batch):  # a cancel does not wait for a place
            return owners.total() < 2 * MAX_RUNNING
        has_room = owners.total() < MAX_RUNNING and owners[batch.owner] < MAX_RUNNING_A_KEY
        if not (has_room and await self.keys.of_owner(batch.owner)):
            return False
        if batch.deployment not in (await self.deployment.owner(batch.owner)).deployments:
            return False
        return await self._has_weights_of(batch) or time.time() > batch.leased_until + GRACE_SECONDS

    async def _has_weights_of(self, batch: Row[Any]) -> bool:
        """As far as is known. Each answer is checked too."""
        await (catalog := self.deployment.catalog).freshen()
        served = catalog.fingerprints
        return all(
            name.removesuffix(":") in catalog.targets and served.get(name, wanted) == wanted
            for name, wanted in (batch.fingerprints or {}).items()
        )

    async def _run(self, lease: Lease) -> None:
        try:
            with suppress(DatabaseAwayError, LeaseLostError):
                parts = (self.database, self.deployment, self.keys, self.lines, self.settings)
                await BatchRun(*parts, lease).run()
                self.wake()
        except Exception:
            logger.exception("batch %s failed here, and will be tried again", lease.batch_id)
