"""Opens links, each of the best kind that its model allows."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from tritonclient.grpc.service_pb2 import ModelMetadataResponse

from triton_vllm_client._request import RawRequest
from triton_vllm_client._settings import TLS, Metadata
from triton_vllm_client._transport.addresses import Address, Endpoint, resolve
from triton_vllm_client._transport.base import Link, OnFailure, Spawn
from triton_vllm_client._transport.carrier import CarrierLink
from triton_vllm_client._transport.channel import Channel
from triton_vllm_client._transport.plain.infer import infer
from triton_vllm_client._transport.plain.link import PlainLink
from triton_vllm_client._transport.plain.request import Signature
from triton_vllm_client._transport.plain.steps import find_backend_steps
from triton_vllm_protocol import tensors
from triton_vllm_protocol.errors import NotFoundError, TritonVLLMError

_T = TypeVar("_T")


class GrpcTransport:
    def __init__(
        self,
        addresses: Sequence[Address],
        tls: TLS | None,
        metadata: Metadata,
        max_silence: float,
        spawn: Spawn,
    ) -> None:
        self.has_reached_a_server = False
        self._known: dict[Address, list[Endpoint]] = {address: [] for address in addresses}
        self._tls = tls
        self._metadata = metadata
        self._max_silence = max_silence
        self.spawn = spawn
        self._kept: dict[Endpoint, Channel] = {}  # for questions, which come often

    async def endpoints(self) -> list[Endpoint]:
        found = await asyncio.gather(*map(resolve, self._known, self._known.values()))
        self._known = dict(zip(self._known, found, strict=True))
        endpoints = list({each.target: each for servers in found for each in servers}.values())
        for gone in self._kept.keys() - set(endpoints):
            await self._drop(gone)
        return endpoints

    async def connect(self, endpoint: Endpoint, model: str, on_failure: OnFailure) -> Link:
        channel = Channel(endpoint, self._tls, self._metadata)
        try:
            metadata = await channel.describe(model)
            signature = Signature(model, metadata, await find_backend_steps(channel, metadata))
        except BaseException:
            await channel.close()
            raise
        finally:
            self.has_reached_a_server |= channel.answered
        options = (self._max_silence, self.spawn, on_failure)
        if tensors.CARRIER in signature.inputs:
            return CarrierLink(channel, model, *options)
        return PlainLink(signature, channel, model, *options)

    async def models(self, endpoint: Endpoint) -> list[str]:
        return await self._ask(endpoint, Channel.models)

    async def metadata(self, endpoint: Endpoint, model: str) -> dict[str, Any]:
        found = await self._ask(endpoint, lambda channel: channel.describe(model))
        described = {"name": found.name, "versions": [*found.versions], "platform": found.platform}
        for side in ("inputs", "outputs"):
            described[side] = [
                {"name": each.name, "datatype": each.datatype, "shape": [*each.shape]}
                for each in getattr(found, side)
            ]
        return described

    def infer(
        self,
        endpoint: Endpoint,
        metadata: dict[str, Any],
        request: RawRequest,
        closing: asyncio.Future[None],
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        # Not the kept channel, which a failed question closes with all that is open on it.
        channel = Channel(endpoint, self._tls, self._metadata)
        return infer(channel, ModelMetadataResponse(**metadata), request, self.spawn, closing)

    async def _ask(self, endpoint: Endpoint, ask: Callable[[Channel], Awaitable[_T]]) -> _T:
        if (channel := self._kept.get(endpoint)) is None:
            channel = self._kept[endpoint] = Channel(endpoint, self._tls, self._metadata)
        try:
            return await ask(channel)
        except NotFoundError:
            raise
        except TritonVLLMError:
            await self._drop(endpoint)
            raise
        finally:
            self.has_reached_a_server |= channel.answered

    async def close(self) -> None:
        for endpoint in list(self._kept):
            await self._drop(endpoint)

    async def _drop(self, endpoint: Endpoint) -> None:
        if (channel := self._kept.pop(endpoint, None)) is not None:
            await channel.close()
