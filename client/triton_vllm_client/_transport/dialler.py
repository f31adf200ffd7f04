"""Opens links, each of the best kind that its model allows."""

from collections.abc import Callable

from triton_vllm_client._replicas.addresses import Endpoint
from triton_vllm_client._settings import TLS, Metadata
from triton_vllm_client._transport.carrier import CarrierLink
from triton_vllm_client._transport.channel import Channel
from triton_vllm_client._transport.link import Link, Spawn
from triton_vllm_client._transport.plain import PlainLink
from triton_vllm_client._transport.plain_request import Signature
from triton_vllm_protocol import tensors
from triton_vllm_protocol.errors import TritonVLLMError


class Dialler:
    def __init__(
        self, tls: TLS | None, metadata: Metadata, max_silence: float, spawn: Spawn
    ) -> None:
        self.spawn = spawn
        self.has_reached_a_server = False
        self._tls = tls
        self._metadata = metadata
        self._max_silence = max_silence

    async def connect(
        self, endpoint: Endpoint, model: str, on_trouble: Callable[[TritonVLLMError], None]
    ) -> Link:
        channel = Channel(endpoint, self._tls, self._metadata)
        try:
            signature = Signature(model, await channel.describe(model))
        except BaseException:
            await channel.close()
            raise
        finally:
            self.has_reached_a_server |= channel.answered
        kind = CarrierLink if tensors.CARRIER in signature.inputs else PlainLink
        return kind(channel, signature, self._max_silence, self.spawn, on_trouble)

    async def models(self, endpoint: Endpoint) -> list[str]:
        channel = Channel(endpoint, self._tls, self._metadata)
        try:
            return await channel.models()
        finally:
            self.has_reached_a_server |= channel.answered
            await channel.close()
