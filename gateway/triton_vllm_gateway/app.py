"""Every API's routes, and the chores that go on beside them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Final

from sqlalchemy import Connection
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from triton_vllm_client import Client
from triton_vllm_gateway.admin import adapters
from triton_vllm_gateway.admin.adapter_routes import AdaptersApi
from triton_vllm_gateway.admin.publisher import Publisher
from triton_vllm_gateway.admin.routes import FOLLOW_SECONDS, AliasesApi, KeysApi
from triton_vllm_gateway.batches import files
from triton_vllm_gateway.batches import store as batches
from triton_vllm_gateway.batches.dispatcher import BatchDispatcher
from triton_vllm_gateway.batches.file_routes import FilesApi
from triton_vllm_gateway.batches.lines import LineAnswerer
from triton_vllm_gateway.batches.routes import BatchesApi
from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.dialects.fastchat.routes import FastChatApi
from triton_vllm_gateway.dialects.inference import InferenceApi
from triton_vllm_gateway.dialects.models import ModelsApi
from triton_vllm_gateway.dialects.ollama import OllamaApi
from triton_vllm_gateway.dialects.triton.routes import TritonApi
from triton_vllm_gateway.grpc.models import Models
from triton_vllm_gateway.grpc.service import InferenceService
from triton_vllm_gateway.http.routing import Guards, Operation, create_router
from triton_vllm_gateway.keys.accounts import Accounts
from triton_vllm_gateway.keys.ring import KeyRing
from triton_vllm_gateway.keys.usage_routes import UsageApi
from triton_vllm_gateway.metrics import GatewayMetrics
from triton_vllm_gateway.monitoring import MonitoringApi
from triton_vllm_gateway.responses import store as responses
from triton_vllm_gateway.responses.keeper import ResponseKeeper
from triton_vllm_gateway.responses.routes import ResponsesApi
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_gateway.store.database import Database, DatabaseAwayError
from triton_vllm_gateway.store.deployment import Deployment
from triton_vllm_gateway.web.openapi import describe
from triton_vllm_gateway.web.page import page_operations
from triton_vllm_protocol.budget import Budget
from triton_vllm_protocol.dialects.routes import SECTIONS
from triton_vllm_protocol.errors import TritonVLLMError, UnavailableError

logger: Final = logging.getLogger(__name__)

CHORE_SECONDS: Final = 1
SWEEP_SECONDS: Final = 10
LAST_WRITES_SECONDS: Final = 15
_EXPOSED_HEADERS: Final = [
    *("retry-after", "x-request-id", "request-id"),
    *(
        f"x-ratelimit-{a}-{b}"
        for a in ("limit", "remaining", "reset")
        for b in ("requests", "tokens")
    ),
]

Sections = dict[str, list[Operation]]


class GatewayApp:
    """`batch_client` is for batches, which wait out what other requests would be refused for."""

    def __init__(
        self, client: Client, batch_client: Client, database: Database, settings: GatewaySettings
    ) -> None:
        self._database, self._settings = database, settings
        self._catalog, metrics = Catalog(client, settings), GatewayMetrics()
        self._deployment = deployment = Deployment(self._catalog, database, settings.deployment)
        self._keys = KeyRing(database, settings)
        self._accounts = Accounts(database, deployment, metrics)
        buffers = Budget(settings.max_buffered_bytes)
        self._keeper = ResponseKeeper(database, settings)
        routes = LineAnswerer(_flatten(self._dialects(batch_client)[0]), buffers)
        self._dispatcher = BatchDispatcher(database, deployment, self._keys, routes, settings)
        self._metrics = metrics

        sections, self.fastchat = self._dialects(client)
        monitoring = MonitoringApi(client, self._catalog, settings, self._accounts, metrics)
        usage = UsageApi(database, deployment, self._accounts)
        sections |= {
            "Files": FilesApi(database, deployment, settings).operations(),
            "Batches": BatchesApi(database, deployment, settings, self._dispatcher).operations(),
            "Monitoring": monitoring.operations() + usage.operations(),
        }
        self._publisher = Publisher(client, self._catalog, database)
        parts = (client, self._catalog, settings, self._accounts)
        stored = (database, deployment, self._keys, self._publisher)
        managing = (
            KeysApi(*parts, *stored),
            AliasesApi(*parts, *stored),
            AdaptersApi(*parts, *stored),
        )
        sections["Admin"] = [operation for api in managing for operation in api.operations()]
        operations = _flatten(sections) + describe(sections, lambda: self._keys.are_required)
        operations += page_operations()
        guards = Guards(self._keys, metrics, buffers, settings)
        self.grpc = InferenceService(Models(*parts), guards)
        self.asgi: ASGIApp = create_router(operations, guards)
        if origins := settings.cors_origins:
            methods = ("GET", "POST", "DELETE")
            self.asgi = CORSMiddleware(
                self.asgi, origins, methods, ["*"], expose_headers=_EXPOSED_HEADERS
            )

    def _dialects(self, client: Client) -> tuple[Sections, FastChatApi]:
        """The routes that reach a model. A batch may be for any of them that takes JSON."""
        parts = (client, self._catalog, self._settings, self._accounts)
        fastchat, stored = FastChatApi(*parts), (self._database, self._deployment, self._keeper)
        api = InferenceApi(*parts)
        sections = {
            title: [api.operation(*route) for route in routes.items()]
            for title, routes in SECTIONS.items()
        }
        sections["OpenAI"] += ModelsApi(*parts).operations()
        sections["Ollama"] += OllamaApi(*parts).operations()
        sections["Responses"] = ResponsesApi(*parts, *stored).operations()
        sections |= {
            "Triton": TritonApi(*parts).operations(),
            "FastChat worker": fastchat.operations(),
        }
        return sections, fastchat

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._keys.reload_database()
        if self._database.is_up:
            with suppress(DatabaseAwayError):
                await self._publisher.follow_database()
        chores = [
            _repeat(self._publisher.follow_database, FOLLOW_SECONDS),
            _repeat(self._publisher.supply_replicas, CHORE_SECONDS),
            _repeat(self._keys.reload_file, CHORE_SECONDS),
            _repeat(self._keys.reload_database, CHORE_SECONDS),
            _repeat(self._accounts.save, CHORE_SECONDS),
            _repeat(self._update_gauges, CHORE_SECONDS / 4),
            self._meet_the_server(),
            _repeat(self._dispatcher.take_work, CHORE_SECONDS, self._dispatcher.due),
            _repeat(self._sweep, SWEEP_SECONDS),
        ]
        tasks = list(map(asyncio.create_task, chores))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            self._publisher.stop()
            await self._write_the_rest()

    async def _update_gauges(self) -> None:
        self._metrics.database_up.set(self._database.is_up)
        self._metrics.running_batches.set(len(self._dispatcher.running))

    async def _meet_the_server(self) -> None:
        """Its first answer shows which flags name a missing model, and whose data is here."""
        while True:
            with suppress(TritonVLLMError):
                await self._catalog.refresh()
                return await self._deployment.tell_of_others()
            await asyncio.sleep(CHORE_SECONDS)

    async def _write_the_rest(self) -> None:
        """Raises if usage is lost. A batch's unsaved answers are not: their lines run again."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_WRITES_SECONDS):
                await self._dispatcher.stop()
                while True:
                    with suppress(DatabaseAwayError):
                        return await self._accounts.save()
                    if not self._database.exists:  # it never could be made, as the log has said
                        return None
                    await asyncio.sleep(CHORE_SECONDS)
        if rows := self._accounts.unsaved_rows:
            raise TritonVLLMError(
                f"the newest usage is lost, in {rows} of its rows: the database took no write "
                f"for {LAST_WRITES_SECONDS} s"
            )
        return None

    async def _sweep(self) -> None:
        def sweep(db: Connection) -> None:
            files.sweep(db)
            batches.sweep(db, self._settings.keep_seconds)
            responses.sweep(db)
            adapters.sweep(db)

        if self._database.exists:
            await self._database.write(sweep)


def _flatten(sections: Sections) -> list[Operation]:
    return [operation for section in sections.values() for operation in section]


async def _repeat(
    chore: Callable[[], Awaitable[None]], seconds: float, sooner: asyncio.Event | None = None
) -> None:
    due = sooner or asyncio.Event()
    while True:
        due.clear()
        try:
            await chore()
        except UnavailableError:
            pass  # the database has logged it, or the server has yet to start
        except Exception:
            logger.exception("%s failed", chore.__qualname__)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await due.wait()
