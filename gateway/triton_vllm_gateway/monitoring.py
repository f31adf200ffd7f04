"""Health and live figures."""

import asyncio
from typing import Any

import msgspec

from triton_vllm_client import Client, ModelStatus
from triton_vllm_gateway.catalog import Catalog
from triton_vllm_gateway.exchange import Exchange
from triton_vllm_gateway.routes import Route
from triton_vllm_protocol.errors import TritonVLLMError


class Monitoring:
    def __init__(self, client: Client, catalog: Catalog) -> None:
        self._client = client
        self._catalog = catalog

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/health", self._ready, "200 while every model serves", needs_key=False),
            Route("GET", "/health/live", self._live, "200 while the gateway runs", needs_key=False),
            Route("GET", "/stats", self._stats, "Each model's state and engine figures"),
        ]

    async def _ready(self, exchange: Exchange) -> None:
        """Anyone may ask, so the reply names no model and no address. `/stats` does."""
        try:
            await self._catalog.refresh()
        except TritonVLLMError:
            return await exchange.reply_json({"status": "unreachable"}, 503)
        for status in self._catalog.models.values():
            if not status.healthy:
                return await exchange.reply_json({"status": status.state}, 503)
        return await exchange.reply_json({"status": "serving"})

    async def _live(self, exchange: Exchange) -> None:
        await exchange.reply_json({"status": "alive"})

    async def _stats(self, exchange: Exchange) -> None:
        await self._catalog.refresh()
        figures = await asyncio.gather(*map(self._figures, self._catalog.models.values()))
        await exchange.reply_json({"models": {each["name"]: each for each in figures}})

    async def _figures(self, total: ModelStatus) -> dict[str, Any]:
        replicas = await self._client.replicas(total.name)
        states = {
            address: each.state if each else "unreachable" for address, each in replicas.items()
        }
        return msgspec.structs.asdict(total) | {"replicas": states}
