"""Opens links, each of the best kind that its model allows."""

from collections.abc import Sequence

from triton_vllm_client._settings import TLS, Metadata
from triton_vllm_client._transport.addresses import Address, Endpoint, Resolver
from triton_vllm_client._transport.base import Link, OnFailure, Spawn
from triton_vllm_client._transport.carrier import CarrierLink
from triton_vllm_client._transport.channel import Channel
from triton_vllm_client._transport.plain.link import PlainLink
from triton_vllm_client._transport.plain.request import Signature
from triton_vllm_protocol import tensors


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
        self._resolver = Resolver(addresses)
        self._tls = tls
        self._metadata = metadata
        self._max_silence = max_silence
        self._spawn = spawn

    async def endpoints(self) -> list[Endpoint]:
        return await self._resolver.endpoints()

    async def connect(self, endpoint: Endpoint, model: str, on_failure: OnFailure) -> Link:
        channel = Channel(endpoint, self._tls, self._metadata)
        try:
            signature = Signature(model, await channel.describe(model))
        except BaseException:
            await channel.close()
            raise
        finally:
            self.has_reached_a_server |= channel.answered
        options = (self._max_silence, self._spawn, on_failure)
        if tensors.CARRIER in signature.inputs:
            return CarrierLink(channel, model, *options)
        return PlainLink(signature, channel, model, *options)

    async def models(self, endpoint: Endpoint) -> list[str]:
        channel = Channel(endpoint, self._tls, self._metadata)
        try:
            return await channel.models()
        finally:
            self.has_reached_a_server |= channel.answered
            await channel.close()
