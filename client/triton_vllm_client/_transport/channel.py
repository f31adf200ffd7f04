"""One gRPC connection, and the questions that Triton answers by itself."""

import asyncio
from pathlib import Path
from typing import Any, Final

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import BytesValue
from tritonclient.grpc import service_pb2

from triton_vllm_client._settings import TLS, Metadata
from triton_vllm_client._transport import errors
from triton_vllm_client._transport.addresses import Endpoint
from triton_vllm_client._transport.wrong_port import gateways_advice
from triton_vllm_protocol.errors import NotFoundError, TritonVLLMError, UnavailableError
from triton_vllm_protocol.values import brief, refusal

CONNECT_TIMEOUT: Final = 5.0
_SERVICE: Final = "/inference.GRPCInferenceService/"


class Channel:
    """Dropped at its first failure to connect, so gRPC's own back-off never comes into play."""

    def __init__(self, endpoint: Endpoint, tls: TLS | None, metadata: Metadata) -> None:
        self.endpoint = endpoint
        self.answered = False
        self._tls, self._metadata = tls, metadata
        target = f"dns:///{endpoint.target}"
        options: list[tuple[str, Any]] = [
            ("grpc.max_send_message_length", -1),
            ("grpc.max_receive_message_length", -1),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.client_idle_timeout_ms", 30_000),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.enable_http_proxy", int(endpoint.proxied)),
        ]
        if tls is None:
            options.append(("grpc.default_authority", str(endpoint.given)))
            self._channel = grpc.aio.insecure_channel(target, options)
        else:
            options.append(
                ("grpc.ssl_target_name_override", tls.server_name or str(endpoint.given))
            )
            self._channel = grpc.aio.secure_channel(target, _credentials(tls), options)

    def open_stream(self) -> grpc.aio.StreamStreamCall[Any, Any]:
        """With no gRPC deadline: Triton can crash when one passes."""
        return self._channel.stream_stream(
            f"{_SERVICE}ModelStreamInfer",
            request_serializer=lambda r: r if isinstance(r, bytes) else r.SerializeToString(),
            response_deserializer=_parse_stream_response,
        )(metadata=self._metadata)

    async def describe(self, model: str) -> Any:
        """The model's tensors."""
        try:
            return await self._ask("ModelMetadata", name=model)
        except TritonVLLMError as error:
            cause = error.__cause__
            if not (isinstance(cause, grpc.aio.AioRpcError) and errors.names_missing_model(cause)):
                raise
        if not (await self._ask("ServerLive")).live:
            raise UnavailableError(f"{self.endpoint} is starting or stopping")
        try:
            known = f"; its models are: {', '.join(await self.models()) or 'none'}"
        except TritonVLLMError:  # the list may be closed to this caller
            known = ""
        raise NotFoundError(f"{self.endpoint} has no model {brief(model)}{known}")

    async def steps(self, ensemble: str) -> list[Any]:
        return list((await self._ask("ModelConfig", name=ensemble)).config.ensemble_scheduling.step)

    async def is_ready(self, model: str) -> bool:
        return bool((await self._ask("ModelReady", name=model)).ready)

    async def models(self) -> list[str]:
        # Statistics, because servers often close the repository index with the rest of that API.
        return sorted({model.name for model in (await self._ask("ModelStatistics")).model_stats})

    async def close(self) -> None:
        await self._channel.close(None)

    async def _ask(self, method: str, **fields: Any) -> Any:
        if (given := self.endpoint.given).scheme:
            wanted = "the HOST:PORT of a gRPC service, without a scheme"
            url = f"{given.scheme}://{given}"
            raise await gateways_advice(given, self._tls) or refusal("url", wanted, url)
        request = getattr(service_pb2, f"{method}Request")
        response = getattr(service_pb2, f"{method}Response")
        ask = self._channel.unary_unary(
            _SERVICE + method, request.SerializeToString, response.FromString
        )
        try:
            reply = await ask(request(**fields), metadata=self._metadata, timeout=CONNECT_TIMEOUT)
        except grpc.aio.AioRpcError as error:
            self.answered |= errors.comes_from_triton(error)
            if errors.met_http(error) and (advice := await gateways_advice(given, self._tls)):
                raise advice from None
            raise errors.from_rpc(error, self.endpoint, connected=self.answered) from error
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            # This is how gRPC ends a call whose channel another task has closed.
            raise UnavailableError(f"lost the connection to {self.endpoint}") from None
        if reply is None:
            raise UnavailableError(f"{self.endpoint} does not answer as Triton would")
        self.answered = True
        return reply


def _parse_stream_response(data: bytes) -> Any:
    try:
        return service_pb2.ModelStreamInferResponse.FromString(data)
    except DecodeError:
        # Triton's error text is not always UTF-8. Like `BytesValue.value`, it is field 1.
        mended = BytesValue.FromString(data)
        mended.value = mended.value.decode(errors="replace").encode()
        return service_pb2.ModelStreamInferResponse.FromString(mended.SerializeToString())


def _credentials(tls: TLS) -> grpc.ChannelCredentials:
    try:
        authorities, key, certificate = (
            None if file is None else Path(file).read_bytes()
            for file in (tls.ca_file, tls.key_file, tls.cert_file)
        )
    except OSError as error:  # it was there at the start, so it may be in the midst of rotation
        raise UnavailableError(f"cannot read a TLS file: {error}") from error
    return grpc.ssl_channel_credentials(authorities, key, certificate)
