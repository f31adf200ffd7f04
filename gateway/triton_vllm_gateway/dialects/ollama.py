"""The routes by which Ollama's programs learn what a server has."""

import hashlib
import time
from functools import partial
from typing import Any, Final

from starlette.responses import Response

from triton_vllm_gateway.api import Api
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.dialects.errors import OLLAMA_ERRORS
from triton_vllm_protocol.dialects.ollama import timestamp, without_tag
from triton_vllm_protocol.model_names import Target

_VERSION: Final = "0.12.11"  # of Ollama, whose API this is; its programs choose features by it
_STARTED_AT: Final = timestamp(time.time())
_NEVER: Final = "2262-01-01T00:00:00Z"
_CAPABILITIES: Final = {"generate": ["completion", "tools"], "embed": ["embedding"]}


class OllamaApi(Api):
    def operations(self) -> list[Operation]:
        operation = partial(Operation, errors=OLLAMA_ERRORS)
        return [
            operation("GET", "/api/tags", self._tags, "The models, adapters and aliases"),
            operation("GET", "/api/ps", self._loaded, "Those that are awake"),
            operation("POST", "/api/show", self._show, "What one can do", {"model": "vllm_model"}),
            operation(
                "GET", "/api/version", self._version, "The release of Ollama that it follows"
            ),
        ]

    async def _tags(self, request: ApiRequest) -> Response:
        await self.catalog.refresh()
        return json_response({"models": list(map(_card, self.usable(request.key)))})

    async def _loaded(self, request: ApiRequest) -> Response:
        await self.catalog.refresh()
        cards = [
            _card(each) | {"expires_at": _NEVER, "context_length": each.status.context_length}
            for each in self.usable(request.key)
            if each.status.state == "serving"
        ]
        return json_response({"models": cards})

    async def _show(self, request: ApiRequest) -> Response:
        body, request.fingerprint = await request.fields(self.catalog.max_json_items), ""
        status = (
            await self.find(request, without_tag(body.get("model") or body.get("name")))
        ).status
        facts = {"general.architecture": "vllm", "vllm.context_length": status.context_length}
        shown = {"details": _details(status), "model_info": facts, "modified_at": _STARTED_AT}
        capabilities = _CAPABILITIES.get(status.task, []) + ["vision"] * status.takes_images
        unknown = dict.fromkeys(("modelfile", "parameters", "template"), "")
        return json_response(unknown | shown | {"capabilities": capabilities})

    async def _version(self, request: ApiRequest) -> Response:
        return json_response({"version": _VERSION})


def _card(target: Target) -> dict[str, Any]:
    """A digest of the name, since a sleeping model's weights have none."""
    digest = hashlib.sha256(f"{target.name} {target.status.source}".encode()).hexdigest()
    named = {
        "name": target.name,
        "model": target.name,
        "modified_at": _STARTED_AT,
        "digest": digest,
    }
    return named | {"size": target.status.memory_bytes, "details": _details(target.status)}


def _details(status: ModelStatus) -> dict[str, Any]:
    unknown = dict.fromkeys(("format", "family", "parameter_size", "quantization_level"), "")
    return unknown | {"parent_model": status.source, "families": []}
