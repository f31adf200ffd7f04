"""The ASGI app: every API's routes, and the chores that go on beside them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Final

from sqlalchemy import Connection
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from triton_vllm_client import Client
from triton_vllm_gateway.access.accounts import Accounts
from triton_vllm_gateway.access.ring import KeyRing
from triton_vllm_gateway.access.usage_api import UsageApi
from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.dialects.anthropic import AnthropicApi
from triton_vllm_gateway.dialects.fastchat.worker import FastChatWorker
from triton_vllm_gateway.dialects.openai import OpenAIApi
from triton_vllm_gateway.dialects.retrieval import RetrievalApi
from triton_vllm_gateway.dialects.speech import SpeechApi
from triton_vllm_gateway.dialects.tensorrt_llm import TensorRTApi
from triton_vllm_gateway.dialects.triton.routes import TritonApi
from triton_vllm_gateway.http.routing import Operation, create_router
from triton_vllm_gateway.metrics import GatewayMetrics
from triton_vllm_gateway.monitoring import MonitoringApi
from triton_vllm_gateway.openapi import describe
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_gateway.stateful.batch_routes import BatchRoutes
from triton_vllm_gateway.stateful.batch_runner import BatchRunner
from triton_vllm_gateway.stateful.batches import BatchesApi
from triton_vllm_gateway.stateful.files import FilesApi
from triton_vllm_gateway.stateful.response_keeper import ResponseKeeper
from triton_vllm_gateway.stateful.responses import ResponsesApi
from triton_vllm_gateway.store import batches, files, responses
from triton_vllm_gateway.store.database import Database, DatabaseAwayError
from triton_vllm_gateway.web.page import page_operations

logger: Final = logging.getLogger(__name__)

CHORE_SECONDS: Final = 1
SWEEP_SECONDS: Final = 10
_LAST_WRITES_SECONDS: Final = 5
_EXPOSED_HEADERS: Final = [
    *("retry-after", "x-request-id"),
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
        self._keys, self._accounts = KeyRing(database, settings), Accounts(database, metrics)
        self._keeper = ResponseKeeper(database, settings)
        routes = BatchRoutes(_flatten(self._dialects(batch_client)[0]))
        self._runner = BatchRunner(database, self._keys, routes, settings)
        metrics.database_up.set_function(lambda: database.is_up)
        metrics.running_batches.set_function(lambda: len(self._runner.running))

        sections, self.worker = self._dialects(client)
        monitoring = MonitoringApi(client, self._catalog, settings, self._accounts, metrics)
        sections |= {
            "Files": FilesApi(database, settings).operations(),
            "Batches": BatchesApi(database, settings, self._runner).operations(),
            "Monitoring": monitoring.operations() + UsageApi(database, self._accounts).operations(),
        }
        operations = _flatten(sections) + describe(sections, lambda: self._keys.are_required)
        operations += page_operations()
        self.asgi: ASGIApp = create_router(operations, self._keys, metrics, settings)
        if origins := settings.cors_origins:
            methods = ("GET", "POST", "DELETE")
            self.asgi = CORSMiddleware(
                self.asgi, origins, methods, ["*"], expose_headers=_EXPOSED_HEADERS
            )

    def _dialects(self, client: Client) -> tuple[Sections, FastChatWorker]:
        """The routes that reach a model. A batch may be for any of them that takes JSON."""
        parts = (client, self._catalog, self._settings, self._accounts)
        worker = FastChatWorker(*parts)
        sections = {
            "OpenAI": OpenAIApi(*parts).operations(),
            "Responses": ResponsesApi(*parts, self._keeper).operations(),
            "Anthropic": AnthropicApi(*parts).operations(),
            "Reranking and classifying": RetrievalApi(*parts).operations(),
            "Speech": SpeechApi(*parts).operations(),
            "Triton": TritonApi(*parts).operations(),
            "TensorRT-LLM": TensorRTApi(*parts).operations(),
            "FastChat worker": worker.operations(),
        }
        return sections, worker

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._keys.reload_database()
        chores = [
            _repeat(self._keys.reload_file, CHORE_SECONDS),
            _repeat(self._keys.reload_database, CHORE_SECONDS),
            _repeat(self._accounts.save, CHORE_SECONDS),
            _repeat(self._keeper.save, CHORE_SECONDS, self._keeper.due),
            _repeat(self._runner.take_work, CHORE_SECONDS, self._runner.due),
            _repeat(self._sweep, SWEEP_SECONDS),
        ]
        tasks = list(map(asyncio.create_task, chores))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            with suppress(DatabaseAwayError, TimeoutError):
                async with asyncio.timeout(_LAST_WRITES_SECONDS):
                    await self._runner.stop()
                    await self._accounts.save()
                    await self._keeper.save()

    async def _sweep(self) -> None:
        def sweep(db: Connection) -> None:
            files.sweep(db)
            batches.sweep(db, self._settings.keep_seconds)
            responses.sweep(db)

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
        except DatabaseAwayError:
            pass  # the database has logged it
        except Exception:
            logger.exception("%s failed", chore.__qualname__)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await due.wait()
