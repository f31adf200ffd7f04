"""One long-lived gRPC stream to one model, shared by all the calls to it.

A cancelled gRPC call can crash Triton. So a link aborts its requests in-band and half-closes,
and cuts the connection only if the server then fails to end the stream.
"""

import asyncio
import contextlib
import itertools
from abc import ABC, abstractmethod
from typing import Any, Final

import grpc
import msgspec

from triton_vllm_client._transport import errors
from triton_vllm_client._transport.base import OnFailure, Receiver, Spawn
from triton_vllm_client._transport.channel import Channel
from triton_vllm_client._transport.messages import control_request
from triton_vllm_protocol.control import GetStatus, ModelStatus
from triton_vllm_protocol.errors import (
    InternalError,
    PermissionDeniedError,
    TritonVLLMError,
    UnavailableError,
)

CLOSE_TIMEOUT: Final = 5.0
WRITE_ERRORS: Final = (grpc.RpcError, grpc.aio.InternalError, asyncio.InvalidStateError)
_TICK: Final = 0.5
_PROBE: Final = "status"
ABORT_ID: Final = "abort"

_decode_status: Final = msgspec.json.Decoder(ModelStatus).decode


class GrpcLink(ABC):
    has_carrier: bool

    def __init__(
        self, channel: Channel, model: str, max_silence: float, spawn: Spawn, on_failure: OnFailure
    ) -> None:
        self.calls: dict[int, Receiver] = {}
        self.error: TritonVLLMError | None = None  # set once it is closed
        self.silent_for = 0.0
        self.age = 0.0
        self._retired = False
        self._channel = channel
        self._model = model
        self._max_silence = max_silence
        self._spawn = spawn
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._unsent: dict[int, Receiver] = {}
        self._aborted: list[int] = []
        self._probe: asyncio.Future[ModelStatus | TritonVLLMError] | None = None
        self._probe_due = False
        self._not_ready = self._is_gateway = False
        self._writable = asyncio.Event()
        self._stream = channel.open_stream()
        self._reader = spawn(self._read())
        self._writer = spawn(self._write())
        self._watchdog = self._loop.call_later(_TICK, self._tick)

    @abstractmethod
    def _next_request(self) -> Any | None:
        """Take from the unsent and aborted calls what the next Triton request will hold."""

    @abstractmethod
    def _take_response(self, response: Any) -> None: ...

    @abstractmethod
    def _take_error(self, request_id: str, error: TritonVLLMError) -> None: ...

    def submit(self, call: Receiver) -> int:
        """Queue the call, to leave with the others of this turn of the event loop."""
        number = next(self._numbers)
        self.calls[number] = self._unsent[number] = call
        self._writable.set()
        return number

    def abort(self, number: int) -> None:
        if self.calls.pop(number, None) is not None and self._unsent.pop(number, None) is None:
            self._aborted.append(number)
            self._writable.set()

    async def status(self) -> ModelStatus:
        """Probe the model over this very stream, so that the answer vouches for all of the path."""
        if (self.calls or self._not_ready) and not self._is_gateway:
            await self._check_ready()
        if self.error is not None:
            raise self.error
        self._probe = self._loop.create_future()
        self._probe_due = True
        self._writable.set()
        if isinstance(result := await self._probe, TritonVLLMError):
            raise result
        self._is_gateway = result.max_request_bytes is not None  # which is always safe to write to
        return result

    def retire(self) -> None:
        """Another link takes the new calls. This one closes when its own have ended."""
        self._retired = True
        self._spawn(self._keep_probing())

    async def _keep_probing(self) -> None:
        while self.error is None:  # or its slow calls would pass for silence
            with contextlib.suppress(TritonVLLMError):
                await self.status()
            await asyncio.sleep(_TICK)

    def close(self, error: TritonVLLMError) -> None:
        """Fail the open calls with `error`, and disconnect in the background."""
        if self.error is not None:
            return
        self.error = error
        self._watchdog.cancel()
        self._end_probe(error)
        self._fail(self.calls, error)
        self._writable.set()
        if not self._reader.cancelling():  # or else the event loop is shutting down
            self._spawn(self._hang_up())

    async def _check_ready(self) -> None:
        model, server = self._model, self._channel.endpoint
        try:
            if not await self._channel.is_ready(model):
                raise errors.ModelNotReadyError(f"{server} is stopping, or loading {model!r}")
        except errors.ModelNotReadyError as error:
            self._pause_writes(error)
            raise
        except PermissionDeniedError:
            pass  # Triton's health calls may be closed to a caller that is free to infer
        self._not_ready = False
        self._writable.set()

    def _pause_writes(self, error: TritonVLLMError) -> None:
        """Write no more: Triton 2.51 can crash if it refuses a request amid other responses."""
        self._not_ready = True
        self._fail(self._unsent, error)

    def _fail(self, calls: dict[int, Receiver], error: TritonVLLMError) -> None:
        if not self._retired:
            self._on_failure(error)
        for number, call in list(calls.items()):
            self.abort(number)
            call.finish(error)

    def _finish(self, number: int, error: TritonVLLMError | None) -> None:
        if (call := self.calls.pop(number, None)) is not None:
            call.finish(error)

    def _time_left(self, call: Receiver) -> float | None:
        return None if call.deadline is None else max(call.deadline - self._loop.time(), 0.001)

    @staticmethod
    def _unwrap(response: Any) -> memoryview:
        return memoryview(response.raw_output_contents[0])[4:]

    async def _write(self) -> None:
        # A failed write also fails the reader, which has the reason.
        with contextlib.suppress(*WRITE_ERRORS):
            while True:
                if self._probe_due and self.error is None:
                    self._probe_due = False
                    await self._stream.write(control_request(self._model, _PROBE, GetStatus()))
                elif not self._not_ready and (request := self._next_request()) is not None:
                    await self._stream.write(request)
                    del request
                elif self.error is None:
                    self._writable.clear()
                    await self._writable.wait()
                else:
                    return await self._stream.done_writing()

    async def _read(self) -> None:
        server = self._channel.endpoint
        try:
            while (message := await self._stream.read()) is not grpc.aio.EOF:
                if self.error is None:
                    self._dispatch(message)
        except grpc.aio.AioRpcError as error:
            self.close(errors.from_rpc(error, server, connected=True))
        else:
            self.close(errors.lost(f"{server} ended the stream"))

    def _dispatch(self, message: Any) -> None:
        try:
            response = message.infer_response
            if message.error_message:
                failure = errors.from_response(message.error_message, self._channel.endpoint)
                self._route_error(response.id, failure)
            elif response.id not in (_PROBE, ABORT_ID):
                self.silent_for = 0.0
                self._take_response(response)
            elif response.id == _PROBE and response.raw_output_contents:
                self.silent_for = 0.0
                self._end_probe(_decode_status(self._unwrap(response)))
        except Exception as cause:  # whatever it is, the calls must not be left waiting
            error = InternalError(f"cannot read the reply of {self._channel.endpoint}: {cause!r}")
            error.__cause__ = cause
            self.close(error)

    def _route_error(self, request_id: str, error: TritonVLLMError) -> None:
        if isinstance(error, errors.ModelNotReadyError):
            self._pause_writes(error)
        if request_id == _PROBE and isinstance(error, errors.ModelNotReadyError):
            self._end_probe(error)
        elif request_id in (_PROBE, ""):
            self.close(errors.lost(error.message))
        elif request_id != ABORT_ID:
            self._take_error(request_id, error)

    def _end_probe(self, result: ModelStatus | TritonVLLMError) -> None:
        if self._probe is not None and not self._probe.done():
            self._probe.set_result(result)

    def _tick(self) -> None:
        # Ticks, not the clock: a blocked or suspended client must not blame the server.
        self.age += _TICK
        self.silent_for += _TICK
        server = self._channel.endpoint
        if self.silent_for > self._max_silence:
            self.close(errors.lost(f"{server} has been silent for {self._max_silence:g} s"))
        elif self._retired and not self.calls:
            self.close(UnavailableError(f"the connection to {server} was replaced"))
        else:
            self._watchdog = self._loop.call_later(_TICK, self._tick)

    async def _hang_up(self) -> None:
        try:
            await asyncio.wait([self._reader], timeout=CLOSE_TIMEOUT)
        finally:
            await self._channel.close()
            self._reader.cancel()
            self._writer.cancel()
            del self._stream, self._reader, self._writer  # gRPC keeps the socket for as long
