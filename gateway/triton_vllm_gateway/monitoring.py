"""Health and live figures."""

import asyncio
from functools import partial
from typing import Any

import msgspec
from starlette.responses import Response

from triton_vllm_client import ModelStatus
from triton_vllm_gateway.api import Api
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_protocol.errors import TritonVLLMError


class MonitoringApi(Api):
    def operations(self) -> list[Operation]:
        probe = partial(Operation, "GET", needs_key=False)
        return [
            probe("/health", self._ready, "200 while every model serves"),
            probe("/health/live", self._live, "200 while the gateway runs"),
            Operation("GET", "/stats", self._stats, "Each model's state and engine figures"),
        ]

    async def _ready(self, request: ApiRequest) -> Response:
        """Anyone may ask, so the reply names no model and no address. `/stats` does."""
        try:
            await self.catalog.refresh()
        except TritonVLLMError:
            return json_response({"status": "unreachable"}, 503)
        states = [status.state for status in self.catalog.models if not status.healthy]
        return json_response({"status": [*states, "serving"][0]}, 503 if states else 200)

    async def _live(self, request: ApiRequest) -> Response:
        return json_response({"status": "alive"})

    async def _stats(self, request: ApiRequest) -> Response:
        await self.catalog.refresh()
        figures = await asyncio.gather(*map(self._figures, self.catalog.models))
        return json_response({"models": {each["name"]: each for each in figures}})

    async def _figures(self, total: ModelStatus) -> dict[str, Any]:
        replicas = await self.client.replicas(total.name)
        states = {
            address: each.state if each else "unreachable" for address, each in replicas.items()
        }
        return msgspec.structs.asdict(total) | {"replicas": states}
