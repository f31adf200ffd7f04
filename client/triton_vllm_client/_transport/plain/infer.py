"""One request to any Triton model, by its own tensors, on a stream of its own.

As on a link, the stream is never cancelled. It is half-closed, and read to its end.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Any, Final

import grpc
import numpy
from tritonclient.grpc import InferResult, service_pb2

from triton_vllm_client._request import RawRequest
from triton_vllm_client._transport import errors
from triton_vllm_client._transport.base import Spawn
from triton_vllm_client._transport.channel import Channel
from triton_vllm_client._transport.grpc_link import CLOSE_TIMEOUT, WRITE_ERRORS
from triton_vllm_client._transport.messages import add_input, control_request, set_parameters
from triton_vllm_client._transport.plain.steps import find_backend_steps, name_the_caller
from triton_vllm_protocol import tensors
from triton_vllm_protocol.control import Abort
from triton_vllm_protocol.errors import InvalidArgumentError, RequestCancelledError
from triton_vllm_protocol.values import brief, suggest

_ABORT: Final = secrets.token_hex(8)  # an id that no caller has
_COUNTS: Final = (tensors.NUM_INPUT_TOKENS, tensors.NUM_OUTPUT_TOKENS)


@contextlib.asynccontextmanager
async def infer(
    channel: Channel, metadata: Any, raw: RawRequest, spawn: Spawn, closing: asyncio.Future[None]
) -> AsyncIterator[AsyncIterator[Any]]:
    """Takes over the channel, and closes it."""
    exchange = _Exchange(channel, raw)
    spawn(exchange.run(metadata, closing))
    try:
        yield exchange.results()
    finally:
        exchange.leave()


class _Exchange:
    def __init__(self, channel: Channel, raw: RawRequest) -> None:
        self._left: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._channel = channel
        self._raw = raw
        self._arrived = asyncio.Queue[Any]()  # results, then None or an error
        self._ended = False
        self._hidden: set[str] = set()
        self._prompt_tokens = self._output_tokens = 0

    async def results(self) -> AsyncIterator[Any]:
        while (result := await self._arrived.get()) is not None:
            if isinstance(result, Exception):
                raise result
            yield result

    def leave(self) -> None:
        if not self._left.done():
            self._left.set_result(None)

    async def run(self, metadata: Any, closing: asyncio.Future[None]) -> None:
        try:
            request, aborts = await self._prepare(metadata)
            stream = self._channel.open_stream()
            reading = asyncio.create_task(self._read(stream))
            # A failed write also fails the reader, which has the reason.
            with contextlib.suppress(*WRITE_ERRORS):
                await stream.write(request)
                await asyncio.wait([self._left, closing], return_when=asyncio.FIRST_COMPLETED)
                for abort in () if self._ended else aborts:
                    await stream.write(abort)
                await stream.done_writing()
            await asyncio.wait([reading, closing], return_when=asyncio.FIRST_COMPLETED)
            self._end(RequestCancelledError("the client was closed"))
            await asyncio.wait([reading], timeout=CLOSE_TIMEOUT)
        except Exception as error:  # whatever it is, the caller must not be left waiting
            self._end(error)
        finally:
            await self._channel.close()

    async def _prepare(self, metadata: Any) -> tuple[Any, list[Any]]:
        """The request, and what would abort it."""
        raw = self._raw
        inputs, outputs = dict(raw.inputs), list(raw.outputs)
        if raw.caller.on_usage:
            self._hidden = _ask_for_counts(metadata, inputs, outputs)
        request = _build(metadata, raw, inputs, outputs)
        if not (steps := await find_backend_steps(self._channel, metadata)).models:
            return request, []
        name_the_caller(request, raw.caller, raw.background)
        token = request.parameters[tensors.ABORT_TOKEN]
        token.string_param = token.string_param or secrets.token_hex(16)
        order = Abort([token.string_param])
        return request, [control_request(model, _ABORT, order) for model in steps.models]

    async def _read(self, stream: Any) -> None:
        server = self._channel.endpoint
        try:
            while (message := await stream.read()) is not grpc.aio.EOF:
                if message.error_message:
                    self._end(errors.from_response(message.error_message, server))
                elif not self._ended and message.infer_response.id != _ABORT:
                    self._take(message.infer_response)
        except grpc.aio.AioRpcError as error:
            self._end(errors.from_rpc(error, server, connected=True))
        finally:
            self._end(errors.lost(f"{server} ended the stream"))

    def _take(self, response: Any) -> None:
        for place in reversed(range(len(response.outputs))):
            name = response.outputs[place].name
            if name == tensors.NUM_INPUT_TOKENS:
                self._prompt_tokens = int(InferResult(response).as_numpy(name).sum())
            elif name == tensors.NUM_OUTPUT_TOKENS:
                self._output_tokens += int(InferResult(response).as_numpy(name).sum())
            if name in self._hidden:
                del response.outputs[place], response.raw_output_contents[place]
        if response.outputs and not self._left.done():
            self._arrived.put_nowait(InferResult(response))
        if response.parameters["triton_final_response"].bool_param:
            self._end(None)

    def _end(self, error: Exception | None) -> None:
        if not self._ended:
            self._ended = True
            self._arrived.put_nowait(error)
            self.leave()
            counts = (self._prompt_tokens, self._output_tokens)
            if (on_usage := self._raw.caller.on_usage) and any(counts):
                on_usage(*counts)


def _ask_for_counts(metadata: Any, inputs: dict[str, Any], outputs: list[str]) -> set[str]:
    """Turn on the token counts that the model has. Returns those that the caller did not want."""
    hidden = set()
    for name in (each.name for each in metadata.outputs if each.name in _COUNTS):
        flag = tensors.RETURN_FLAGS[name]
        if any(each.name == flag for each in metadata.inputs) and not numpy.any(inputs.get(flag)):
            inputs[flag] = True
            hidden.add(name)
        if outputs and name not in outputs:
            outputs.append(name)
            hidden.add(name)
    return hidden


def _build(metadata: Any, raw: RawRequest, inputs: dict[str, Any], outputs: list[str]) -> Any:
    request = service_pb2.ModelInferRequest(
        model_name=raw.model, model_version=raw.version, id=raw.label
    )
    declared = {each.name: each for each in metadata.inputs}
    for name, values in inputs.items():
        if name not in declared:
            hint = suggest(name, declared)
            raise InvalidArgumentError(f"{raw.model!r} has no input {brief(name)}{hint}")
        add_input(request, name, declared[name].datatype, len(declared[name].shape), values)
    for name in outputs:
        request.outputs.add(name=name)
    set_parameters(request, raw.parameters)
    return request
