"""Health and live figures."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import msgspec
from prometheus_client import generate_latest
from starlette.responses import Response

from triton_vllm_client import ModelStatus
from triton_vllm_gateway.api import Api
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.metrics import GatewayMetrics
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.http_heads import GRPC_PORT_HEADER

_PROMETHEUS_TEXT: Final = "text/plain; version=0.0.4"


@dataclass
class MonitoringApi(Api):
    metrics: GatewayMetrics

    def operations(self) -> list[Operation]:
        probe = partial(Operation, "GET", needs_key=False, any_host=True)
        return [
            probe("/health", self._ready, "200 while every model serves"),
            probe("/health/live", self._live, "200 while the gateway runs"),
            Operation("GET", "/stats", self._stats, "Each model's state and engine figures"),
            Operation("GET", "/metrics", self._metrics, "The gateway's own, for Prometheus"),
        ]

    async def _ready(self, request: ApiRequest) -> Response:
        """Anyone may ask, so the reply names no model and no address. `/stats` does."""
        state = await self.catalog.state()
        return json_response({"status": state}, 200 if state == "serving" else 503)

    async def _live(self, request: ApiRequest) -> Response:
        request.reply_headers[GRPC_PORT_HEADER] = str(self.settings.grpc_port or "off")
        return json_response({"status": "alive"})

    async def _stats(self, request: ApiRequest) -> Response:
        await self.catalog.refresh()
        shown = (self.visible_part(request.key, each) for each in self.catalog.models)
        figures = await asyncio.gather(*map(self._figures, filter(None, shown)))
        return json_response({"models": {each["name"]: each for each in figures}})

    async def _metrics(self, request: ApiRequest) -> Response:
        if request.key.models:
            raise HttpRefusal(403, "a key that is confined to some models cannot see the metrics")
        return Response(generate_latest(self.metrics.registry), media_type=_PROMETHEUS_TEXT)

    async def _figures(self, total: ModelStatus) -> dict[str, Any]:
        replicas = await self.client.replicas(total.name)
        states = {
            address: each.state if each else "unreachable" for address, each in replicas.items()
        }
        return msgspec.structs.asdict(total) | {"replicas": states}
