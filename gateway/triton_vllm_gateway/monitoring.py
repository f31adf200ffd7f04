"""Health and live figures."""

import asyncio
from collections import defaultdict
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
from triton_vllm_gateway.lookout import Lookout
from triton_vllm_gateway.metrics import GatewayMetrics
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.http_heads import GRPC_PORT_HEADER

_PROMETHEUS_TEXT: Final = "text/plain; version=0.0.4"


@dataclass
class MonitoringApi(Api):
    metrics: GatewayMetrics

    def __post_init__(self) -> None:
        self._lookout = Lookout(self.client)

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
        """Each model answers for itself, so that one which is stuck hides no other."""
        await (self.catalog.freshen(0) if self.catalog.models else self.catalog.refresh())
        key = request.key
        allowed = [each for each in self.catalog.models if self.visible_part(key, each)]
        sightings = await asyncio.gather(*map(self._lookout.look_at, allowed))
        names, figures = defaultdict[str, list[str]](list), dict[str, Any]()
        for target in self.usable(key):
            names[target.status.name].append(target.name)
        for total, replicas in sightings:
            if status := self.visible_part(key, self.catalog.with_uploads(total)):
                for name, cause in status.unloaded_models.items():
                    failed = ModelStatus(
                        name=name,
                        state="failed",
                        detail=cause,
                        task="",
                        source="",
                        context_length=0,
                    )
                    figures.setdefault(name, _figures(failed, {}, []))
                figures[status.name] = _figures(status, replicas, names[status.name])
        return json_response({"models": dict(sorted(figures.items()))})

    async def _metrics(self, request: ApiRequest) -> Response:
        if request.key.models:
            raise HttpRefusal(403, "a key that is confined to some models cannot see the metrics")
        return Response(generate_latest(self.metrics.registry), media_type=_PROMETHEUS_TEXT)


def _figures(status: ModelStatus, replicas: dict[str, str], names: list[str]) -> dict[str, Any]:
    figures = msgspec.structs.asdict(status) | {"replicas": replicas, "names": names}
    del figures["unloaded_models"]
    return figures
