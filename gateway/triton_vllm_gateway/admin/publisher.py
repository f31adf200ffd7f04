"""Brings the database's aliases to the catalog, and its adapters to every replica."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

import msgspec
from sqlalchemy import Connection

from triton_vllm_client import Client
from triton_vllm_gateway.admin import adapters, aliases
from triton_vllm_gateway.admin.adapters import Version
from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.names import Alias
from triton_vllm_gateway.store.database import Database, data_folder
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import FailedPreconditionError, TritonVLLMError
from triton_vllm_protocol.uploads import ON_TRIAL, SECRET_FILE, SECRET_VARIABLE, Order, Wanted, sign

logger: Final = logging.getLogger(__name__)

LINGER_SECONDS: Final = 3
"""A removed adapter stays on the replicas until every gateway has stopped sending to it."""
_PIECE_SECONDS: Final = 60
_POLL_SECONDS: Final = 0.2


class Publisher:
    def __init__(self, client: Client, catalog: Catalog, database: Database) -> None:
        self.faults: dict[tuple[str, str], TritonVLLMError] = {}  # by model and replica
        self._client, self._catalog, self._database = client, catalog, database
        self._versions: list[Version] = []
        self._reading = asyncio.Lock()
        self._supplying: dict[tuple[str, str], asyncio.Task[None]] = {}

    def versions(self, model: str | None = None) -> list[Version]:
        reach = self._catalog.reach
        return [v for v in self._versions if v.deployment in reach and model in (None, v.model)]

    async def follow_database(self) -> None:
        if self._database.exists:
            async with self._reading:  # so that an older read never follows a newer
                named, self._versions = await self._database.read(_load)
            self._catalog.adopt(named, adapters.as_names(self._versions))

    async def supply_replicas(self) -> None:
        if self._versions:
            await self._catalog.freshen()
        models = {each.model for each in self.versions()} & self._catalog.targets.keys()
        await asyncio.gather(*map(self._look_at, models))

    async def until_taken(self, version: Version, name: str) -> list[ModelStatus]:
        """Wait for each replica that serves to load it or refuse it, and return their statuses."""
        self.faults = {place: e for place, e in self.faults.items() if place[0] != version.model}
        await self.follow_database()
        while True:
            serving = {r: s for r, s in (await self._look_at(version.model)).items() if s.healthy}
            behind = [r for r, s in serving.items() if s.uploads.get(name) != version.id]
            is_due = (name, version) in _wanted(self.versions(version.model))
            if not (behind and is_due):  # another change may have overtaken it
                return [*serving.values()]
            for replica in behind:
                if (fault := self.faults.get((version.model, replica))) and not fault.retryable:
                    raise FailedPreconditionError(f"{replica} did not take it: {fault.message}")
            await asyncio.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        for task in self._supplying.values():
            task.cancel()

    async def _look_at(self, model: str) -> dict[str, ModelStatus]:
        replicas = {
            name: each for name, each in (await self._client.replicas(model)).items() if each
        }
        for replica, status in replicas.items():
            task = self._supplying.get(place := (model, replica))
            if not any(self._orders(status, 0)):
                self.faults.pop(place, None)
            elif task is None or task.done():
                self._supplying[place] = asyncio.create_task(self._supply(replica, status))
        return replicas

    def _orders(self, status: ModelStatus, as_of: float) -> Iterator[Order]:
        for name, version in _wanted(self.versions(status.name)):
            if version and status.uploads.get(name) != version.id:
                yield Order(name, version.id, as_of, version.sizes)
            elif not version and name in status.uploads:
                yield Order(name, None, as_of)

    async def _supply(self, replica: str, status: ModelStatus) -> None:
        place, as_of = (status.name, replica), time.time()
        try:
            await self.follow_database()
            for order in list(self._orders(status, as_of)):
                await self._deliver(replica, status.name, order)
            self.faults.pop(place, None)
        except TritonVLLMError as error:
            if str(self.faults.get(place)) != str(error):
                logger.warning("%s cannot be given its adapters: %s", replica, error.message)
            self.faults[place] = error.without_frames()

    async def _deliver(self, replica: str, model: str, order: Order) -> None:
        secret = _secret()
        with suppress(TimeoutError):  # the next look tries again
            while True:
                async with asyncio.timeout(_PIECE_SECONDS):
                    reply = await self._client.control(replica, model, sign(order, secret, model))
                order.place = wanted = msgspec.json.decode(reply, type=Wanted | None)
                if not (wanted and order.version):
                    return
                if not (data := await self._database.read(adapters.piece, order.version, wanted)):
                    return  # it has been removed meanwhile
                order.data = data


def _wanted(versions: list[Version]) -> list[tuple[str, Version | None]]:
    """Removals come last, since a version that has passed its trial keeps its files."""
    wanted: dict[str, Version | None] = {}
    for each in adapters.newest(versions):
        if each.state == "good":
            wanted[each.name] = each
        elif time.time() > each.changed_at + LINGER_SECONDS:
            wanted.setdefault(each.name, None)
    wanted |= {ON_TRIAL + each.id: each if each.state == "on trial" else None for each in versions}
    return sorted(wanted.items(), key=lambda item: item[1] is None)


def _load(db: Connection) -> tuple[list[Alias], list[Version]]:
    return aliases.load(db), adapters.load(db)


def _secret() -> str:
    with suppress(OSError):
        return os.environ.get(SECRET_VARIABLE) or (data_folder() / SECRET_FILE).read_text().strip()
    raise FailedPreconditionError(f"give the gateway and its servers one {SECRET_VARIABLE}")
