"""Ask a Triton's models how they are, by the streamed path that real requests take.

No call has a gRPC deadline or is cancelled while Triton may be well, since either can crash it.
The caller just stops waiting.
"""

import time
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import msgspec
from tritonclient.grpc import service_pb2, service_pb2_grpc

from triton_vllm_protocol import tensors
from triton_vllm_protocol.carrier import VERSION
from triton_vllm_protocol.control import GetStatus, ModelStatus

ModelKey = tuple[str, str]
"""A name and a version."""

ProbeResult = ModelStatus | str
"""A status, or the error that came in its place."""


class GrpcTarget(msgspec.Struct, frozen=True):
    """A gRPC port, and the PEM files and metadata that a client needs for it."""

    url: str
    tls: bool = False
    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    server_name: str | None = None
    metadata: tuple[tuple[str, str], ...] = ()


class QueueStats(NamedTuple):
    """The requests that have left Triton's queue for a model, and their time in it together."""

    requests: int
    seconds: float


class ProbeError(Exception):
    """Triton could not be asked."""


class Probe:
    """Every method but `close` blocks until Triton answers, so call them in a thread."""

    def __init__(self, target: GrpcTarget) -> None:
        self.in_flight: tuple[ModelKey, float] | None = None  # whom, and since when
        self._channel = _connect(target)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._metadata = target.metadata
        self._ours: dict[ModelKey, bool] = {}

    def is_ready(self) -> bool:
        return bool(self._call(self._stub.ServerReady, service_pb2.ServerReadyRequest()).ready)

    def loaded(self) -> dict[ModelKey, QueueStats]:
        # Unlike the repository index, statistics stay open when administration is closed.
        reply = self._call(self._stub.ModelStatistics, service_pb2.ModelStatisticsRequest())
        queues = {(m.name, m.version): m.inference_stats.queue for m in reply.model_stats}
        return {model: QueueStats(each.count, each.ns / 1e9) for model, each in queues.items()}

    def statuses(self, models: list[ModelKey]) -> dict[str, ProbeResult]:
        """The answers of those of `models` that run on our backend."""
        self._ours = {model: self._is_ours(model) for model in models}
        asked = [model for model in models if self._ours[model]]
        answers: dict[str, ProbeResult] = {}
        for name, version in asked:
            self.in_flight = ((name, version), time.monotonic())
            try:
                answer = self._ask(name, version)
            finally:
                self.in_flight = None
            if isinstance(answer, str):  # it may have been replaced by another kind of model
                del self._ours[name, version]
            several = sum(other == name for other, _ in asked) > 1
            answers[f"{name} version {version}" if several else name] = answer
        return answers

    def close(self) -> None:
        """Cancel whatever is open. Only for a Triton that is gone or being stopped."""
        self._channel.close()

    def _is_ours(self, model: ModelKey) -> bool:
        if model in self._ours:
            return self._ours[model]
        request = service_pb2.ModelMetadataRequest(name=model[0], version=model[1])
        metadata = self._call(self._stub.ModelMetadata, request)
        inputs = {each.name for each in metadata.inputs}
        outputs = {each.name for each in metadata.outputs}
        return tensors.CONTROL in inputs and tensors.CONTROL_REPLY in outputs

    def _call(self, method: Any, request: Any) -> Any:
        try:
            return method(request, metadata=self._metadata)
        except (grpc.RpcError, ValueError) as error:  # ValueError: the channel was closed
            raise ProbeError(error.details() if isinstance(error, grpc.Call) else error) from None

    def _ask(self, name: str, version: str) -> ProbeResult:
        request = service_pb2.ModelInferRequest(model_name=name, model_version=version)
        control = request.inputs.add(name=tensors.CONTROL, datatype="BYTES", shape=[1])
        control.contents.bytes_contents.append(msgspec.json.encode(GetStatus(VERSION)))
        request.outputs.add(name=tensors.CONTROL_REPLY)
        # Each question has a stream of its own, read to its end: Triton cannot unload a model,
        # nor exit, while a stream that has used it stays open.
        for response in self._call(self._read_stream, request):
            if response.error_message:
                return str(response.error_message)
            for content in response.infer_response.raw_output_contents:
                return _decode(content[4:])  # after the element's length
        return "the stream ended without a status"

    def _read_stream(self, request: Any, **options: Any) -> list[Any]:
        return list(self._stub.ModelStreamInfer(iter([request]), **options))


def _decode(reply: bytes) -> ProbeResult:
    try:
        return msgspec.json.decode(reply, type=ModelStatus)
    except msgspec.DecodeError as error:
        return f"its status cannot be read: {error}"


def _connect(target: GrpcTarget) -> grpc.Channel:
    settings: list[tuple[str, Any]] = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]
    if not target.tls:
        return grpc.insecure_channel(target.url, settings)
    if target.server_name:
        settings.append(("grpc.ssl_target_name_override", target.server_name))
    files = (target.ca, target.key, target.cert)
    pems = (Path(file).read_bytes() if file else None for file in files)
    return grpc.secure_channel(target.url, grpc.ssl_channel_credentials(*pems), settings)
