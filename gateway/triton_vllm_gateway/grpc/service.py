"""The gRPC methods. Each reads its request only once its key has passed."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Final, NoReturn

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from triton_vllm_gateway.grpc.exchange import Exchange
from triton_vllm_gateway.grpc.models import Models
from triton_vllm_gateway.grpc.relay import for_grpc
from triton_vllm_gateway.http.routing import Guards
from triton_vllm_gateway.keys.store import ANONYMOUS, Key
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.errors import (
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    TritonVLLMError,
    UnavailableError,
    parse_error,
)
from triton_vllm_protocol.values import brief

SERVICE: Final = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_NEED_NO_KEY: Final = ("ServerLive", "ServerReady")

_Context = grpc.aio.ServicerContext[Any, Any]


class InferenceService:
    def __init__(self, models: Models, guards: Guards) -> None:
        self.models, self._guards = models, guards
        self._open: set[Exchange] = set()
        self._questions: dict[str, Callable[[Key, Any], Awaitable[dict[str, Any]]]] = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ServerMetadata": self._about,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelStatistics": self._names,
        }

    def handler(self) -> grpc.GenericRpcHandler:
        """A unary call is a stream of one message on the wire, and is read as such."""
        calls = {"ModelStreamInfer": self._stream, "ModelInfer": self._infer}
        methods: dict[str, Any] = {
            each.name: grpc.stream_stream_rpc_method_handler(
                self._method(each.name, calls.get(each.name, self._answer)),
                response_serializer=lambda message: message.SerializeToString(),
            )
            for each in SERVICE.methods
        }
        return grpc.method_handlers_generic_handler(SERVICE.full_name, methods)

    async def drain(self, seconds: float) -> None:
        self.models.is_draining, deadline = True, time.monotonic() + seconds
        while self._open and time.monotonic() < deadline:
            for exchange in self._open:
                exchange.outbox.end_when_idle()
            await asyncio.sleep(0.1)

    def _method(self, method: str, answer: Callable[[str, "_Call"], Awaitable[None]]) -> Any:
        async def serve(messages: AsyncIterator[bytes], context: _Context) -> None:
            pairs: Any = context.invocation_metadata() or ()
            headers = {name: each for name, each in pairs if isinstance(each, str)}
            try:
                key = (
                    ANONYMOUS
                    if method in _NEED_NO_KEY
                    else await self._guards.keys.identify(headers)
                )
                await answer(method, _Call(key, headers, messages, context))
            except TritonVLLMError as error:
                await _abort(context, error)

        return serve

    async def _answer(self, method: str, call: "_Call") -> None:
        if method not in self._questions:
            raise PermissionDeniedError(f"the gateway does not relay {method}")
        request = await call.only_request(getattr(service_pb2, f"{method}Request"))
        fields = await self._questions[method](call.key, request)
        await call.context.write(getattr(service_pb2, f"{method}Response")(**fields))

    async def _stream(self, method: str, call: "_Call") -> None:
        async with self._exchange(call, call.requests(service_pb2.ModelInferRequest)) as responses:
            async for message in responses:
                await call.context.write(message)
        if self.models.is_draining and not call.has_ended:
            raise UnavailableError("the gateway is stopping")

    async def _infer(self, method: str, call: "_Call") -> None:
        """Triton refuses this for a model that may stream. Here one response will do."""

        async def one() -> AsyncIterator[Any]:
            yield request

        request, answers = await call.only_request(service_pb2.ModelInferRequest), []
        async with self._exchange(call, one()) as responses:
            async for message in responses:
                if message.error_message:
                    raise parse_error(message.error_message)
                answers += [message.infer_response] if message.infer_response.outputs else []
                if len(answers) > 1:
                    break
        if len(answers) != 1:
            count = "several responses" if answers else "no response"
            raise InvalidArgumentError(f"the model gave {count}: use ModelStreamInfer")
        answers[0].parameters.clear()
        await call.context.write(answers[0])

    @asynccontextmanager
    async def _exchange(
        self, call: "_Call", requests: AsyncIterator[Any]
    ) -> AsyncIterator[AsyncIterator[Any]]:
        """However the call ends, what is still open of it is aborted in-band."""
        peer = call.context.peer().partition(":")[2]
        exchange = Exchange(self.models, self._guards, call.key, call.headers, peer, self._open)
        self._open.add(exchange)
        reading = asyncio.create_task(exchange.read(requests))
        try:
            yield exchange.outbox.messages()
            if reading.done():
                reading.result()
        finally:
            self._open.remove(exchange)
            reading.cancel()
            exchange.outbox.cancel()

    async def _live(self, key: Key, request: Any) -> dict[str, Any]:
        return {"live": True}

    async def _ready(self, key: Key, request: Any) -> dict[str, Any]:
        return {"ready": await self.models.catalog.state() == "serving"}

    async def _about(self, key: Key, request: Any) -> dict[str, Any]:
        return {"name": "llm-gateway", "version": version("triton-vllm")}

    async def _model_ready(self, key: Key, request: Any) -> dict[str, Any]:
        try:
            if await self.models.locate(key, request.name) is None:
                return {"ready": bool(await self.models.describe(key, request.name))}
            return {"ready": (await self.models.status(key, request.name)).healthy}
        except (NotFoundError, UnavailableError):
            return {"ready": False}

    async def _model_metadata(self, key: Key, request: Any) -> dict[str, Any]:
        try:
            return await self.models.metadata(key, request.name)
        except NotFoundError as error:  # in Triton's words, which its clients know
            unknown = f"Request for unknown model: {brief(request.name)} is not found"
            raise NotFoundError(f"{unknown} ({error.message})") from None

    async def _names(self, key: Key, request: Any) -> dict[str, Any]:
        """It is how the SDK lists models. The counts are each replica's own, and are left out."""
        names = (name for name in await self.models.names(key) if request.name in ("", name))
        return {"model_stats": [{"name": name} for name in names]}


@dataclass
class _Call:
    key: Key
    headers: dict[str, str]
    messages: AsyncIterator[bytes]
    context: _Context
    has_ended: bool = False  # the client has sent its last

    async def requests(self, kind: Any) -> AsyncIterator[Any]:
        try:
            async for message in self.messages:
                yield kind.FromString(message)
        except DecodeError:
            raise InvalidArgumentError(f"a message is no {kind.__name__}") from None
        self.has_ended = True

    async def only_request(self, kind: Any) -> Any:
        if (request := await anext(self.requests(kind), None)) is None:
            raise InvalidArgumentError("the call has no request")
        return request


async def _abort(context: _Context, error: Exception) -> NoReturn:
    is_stranger = isinstance(error, HttpRefusal) and error.status == 401
    failure = for_grpc(error)
    await context.abort(
        grpc.StatusCode["UNAUTHENTICATED" if is_stranger else failure.code], failure.message[:2000]
    )
