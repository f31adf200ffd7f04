"""OpenAI's list of models."""

import time
from dataclasses import replace
from typing import Any, Final

from starlette.responses import Response

from triton_vllm_gateway.api import Api
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_protocol.model_names import Target

_STARTED_AT: Final = int(time.time())


class ModelsApi(Api):
    def operations(self) -> list[Operation]:
        return [
            Operation("GET", "/v1/models", self._list_models, "The models, adapters and aliases"),
            Operation("GET", "/v1/models/{model:path}", self._show_model, "One of them"),
        ]

    async def _list_models(self, request: ApiRequest) -> Response:
        await self.catalog.refresh()
        cards = [_card(each) for each in self.usable(request.key)]
        return json_response({"object": "list", "data": cards})

    async def _show_model(self, request: ApiRequest) -> Response:
        name, request.fingerprint = request.path_params["model"], ""
        target = await self.find(request, name)
        return json_response(
            _card(replace(target, name=name) if name in self.catalog.aliases else target)
        )


def _card(target: Target) -> dict[str, Any]:
    return {
        "id": target.name,
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "triton-vllm",
        "root": target.status.source,
        "parent": None if target.name == target.status.name else target.status.name,
        "max_model_len": target.status.context_length,
        "task": target.status.task,
    }
