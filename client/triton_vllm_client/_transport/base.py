"""What the rest of the SDK knows of the network. Tests put a script behind this seam."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from triton_vllm_client._request import PreparedRequest, RawRequest
from triton_vllm_client._transport.addresses import Endpoint
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.events import Output, Used

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
OnFailure = Callable[[TritonVLLMError], None]


class Receiver(Protocol):
    """A call, as its link sees it. It gets events and then `finish`, unless it is aborted."""

    request: PreparedRequest
    deadline: float | None

    def accept(self, fingerprint: str) -> None: ...

    def receive(self, event: Output) -> None: ...
    def settle(self, used: Used) -> None: ...  # even after an abort
    def finish(self, error: TritonVLLMError | None) -> None: ...


class Link(Protocol):
    """A connection to one model on one server, shared by all the calls to it."""

    calls: dict[int, Receiver]
    error: TritonVLLMError | None  # set once it is closed
    has_carrier: bool
    age: float
    silent_for: float

    def submit(self, call: Receiver) -> int: ...
    def abort(self, number: int) -> None: ...
    async def status(self) -> ModelStatus: ...
    def retire(self) -> None: ...
    def close(self, error: TritonVLLMError) -> None: ...


class Transport(Protocol):
    has_reached_a_server: bool
    spawn: Spawn  # starts a task that closing the client waits for

    async def endpoints(self) -> list[Endpoint]: ...
    async def connect(self, endpoint: Endpoint, model: str, on_failure: OnFailure) -> Link: ...
    async def models(self, endpoint: Endpoint) -> list[str]: ...
    async def metadata(self, endpoint: Endpoint, model: str) -> dict[str, Any]: ...
    def infer(
        self,
        endpoint: Endpoint,
        metadata: dict[str, Any],
        request: RawRequest,
        closing: asyncio.Future[None],
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]: ...
    async def close(self) -> None: ...
