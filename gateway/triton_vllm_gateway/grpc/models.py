"""The models as a gRPC caller sees them: by the gateway's names, and only those of its key."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Final

from msgspec.structs import replace

from triton_vllm_gateway.api import confined
from triton_vllm_gateway.dialects.triton.routes import TritonApi
from triton_vllm_gateway.keys.store import Key
from triton_vllm_gateway.names import with_only
from triton_vllm_protocol import tensors
from triton_vllm_protocol.carrier import VERSION
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import NotFoundError, TritonVLLMError
from triton_vllm_protocol.model_names import Target

_STATUS_SECONDS: Final = 0.5
_METADATA_SECONDS: Final = 5
_OUR_TENSORS: Final = {
    "inputs": (tensors.CARRIER, tensors.CONTROL, tensors.ABORT_TOKEN),
    "outputs": (tensors.FRAME, tensors.CONTROL_REPLY),
}
"""The gateway answers these itself, also for a pipeline that lacks them."""


class _Recent:
    """Answers by model, so that any number of callers cost the server one question at a time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._asked: dict[str, tuple[float, asyncio.Future[Any]]] = {}

    async def get(self, ask: Callable[[str], Awaitable[Any]], model: str) -> Any:
        since, answer = self._asked.get(model, (0.0, None))
        if answer is None or (
            answer.done() and (answer.exception() or time.monotonic() - since > self._seconds)
        ):
            answer = asyncio.ensure_future(ask(model))
            self._asked[model] = (time.monotonic(), answer)
        try:
            return await asyncio.shield(answer)
        except TritonVLLMError as error:
            raise error.copy() from None


@dataclass
class Models(TritonApi):
    is_draining: bool = False
    _statuses: _Recent = field(default_factory=lambda: _Recent(_STATUS_SECONDS))
    _described: _Recent = field(default_factory=lambda: _Recent(_METADATA_SECONDS))

    async def locate(self, key: Key, name: str) -> Target | None:
        """Its main meaning, or None for another backend's model that takes no text."""
        catalog = self.catalog
        if name not in catalog.foreign or catalog.known(name):
            try:
                target = catalog.known(await self.resolve(key, name))
            except TritonVLLMError:
                if name not in catalog.foreign:
                    raise
            else:
                if target and self.visible_part(key, target.status):
                    return target
                if name not in catalog.foreign:
                    raise confined(key)
        if key.models and name not in key.models:
            raise confined(key)
        return None

    async def names(self, key: Key) -> list[str]:
        await self.catalog.refresh()
        ours = {each.name for each in self.catalog.models if self.visible_part(key, each)}
        ours |= {each.name for each in self.usable(key) if each.name in self.catalog.aliases}
        return sorted(
            ours | {name for name in self.catalog.foreign if not key.models or name in key.models}
        )

    async def versions(self, model: str) -> list[str]:
        return list((await self._described.get(self.client.metadata, model))["versions"])

    async def metadata(self, key: Key, name: str) -> dict[str, Any]:
        if (target := await self.locate(key, name)) is None:
            return await self.describe(key, name)
        found: dict[str, Any] = await self._described.get(self.client.metadata, target.status.name)
        more = {
            side: found[side]
            + [
                {"name": each, "datatype": "BYTES", "shape": [1]}
                for each in ours
                if all(each != declared["name"] for declared in found[side])
            ]
            for side, ours in _OUR_TENSORS.items()
        }
        return found | more | {"name": name}

    async def status(self, key: Key, name: str) -> ModelStatus:
        """That of a model of its own, where the name is an adapter's or an alias."""
        if (target := await self.locate(key, name)) is None:
            raise NotFoundError(f"{name!r} is no language model")
        status = await self._status_of(target)
        if target.lora is None:
            status = self.visible_part(key, status) or status
        elif self.may_use(key, target):
            own = {"": fingerprint} if (fingerprint := status.fingerprint(target.lora)) else {}
            status = replace(
                with_only(status, lambda _: False), fingerprints=own, default_adapter=None
            )
        else:
            raise confined(key)
        for other in self.catalog.meanings(name)[1:]:
            if not status.healthy and (standby := await self._status_of(other)).healthy:
                status = replace(status, state=standby.state)
        status = replace(status, is_alias=name != target.status.name)
        if self.is_draining:
            status = replace(status, state="draining", detail="the gateway is stopping")
        return replace(
            status, name=name, protocol=VERSION, max_request_bytes=self.settings.max_body_bytes
        )

    async def _status_of(self, target: Target) -> ModelStatus:
        try:
            return self.catalog.with_uploads(
                await self._statuses.get(self.client.status, target.status.name)
            )
        except TritonVLLMError as error:  # and the caller's open streams wait on, in the gateway
            return replace(
                target.status, state="recovering", detail=error.message, is_loading=False
            )
