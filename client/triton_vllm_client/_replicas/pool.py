"""All that a client holds on one event loop."""

import asyncio
import contextvars
import itertools
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from triton_vllm_client._policy import FailurePolicy
from triton_vllm_client._replicas.group import Group
from triton_vllm_client._replicas.merge import collect, merge_errors
from triton_vllm_client._request import RawRequest
from triton_vllm_client._results import RetryReport
from triton_vllm_client._settings import Retry
from triton_vllm_client._transport.addresses import Endpoint
from triton_vllm_client._transport.base import Spawn, Transport
from triton_vllm_protocol.errors import (
    NotFoundError,
    RequestCancelledError,
    TritonVLLMError,
    UnavailableError,
)
from triton_vllm_protocol.values import brief

_T = TypeVar("_T")


class Pool:
    def __init__(
        self,
        make_transport: Callable[[Spawn], Transport],
        retry: Retry,
        on_retry: Callable[[RetryReport], object],
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.policy = FailurePolicy(
            retry,
            self.loop.time,
            lambda: self.loop.call_soon(self._wake),
            lambda report: self.loop.call_soon(on_retry, report),
        )
        self.waiting: dict[Callable[[], None], None] = {}  # wakes each unsent call, oldest first
        self._transport = make_transport(self._spawn)
        self._groups: dict[str, Group] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._turns = itertools.count()
        self._closing: asyncio.Future[None] = self.loop.create_future()

    def group(self, model: str) -> Group:
        if self._closing.done():
            raise RequestCancelledError("the client is closed")
        if (group := self._groups.get(model)) is None:
            group = self._groups[model] = Group(
                self._transport, model, self._wake, lambda: self._groups.pop(model)
            )
        group.last_used = self.loop.time()
        return group

    async def models(self) -> list[str]:
        endpoints = await self._transport.endpoints()
        queries = [self._spawn(_caught(self._transport.models(each))) for each in endpoints]
        return sorted({name for names in await collect(queries, bool) for name in names})

    async def metadata(self, model: str) -> dict[str, Any]:
        return (await self._locate(model))[1]

    @asynccontextmanager
    async def infer(
        self, request: RawRequest, replica: str | None = None
    ) -> AsyncIterator[AsyncIterator[Any]]:
        sequence = request.parameters.get("sequence_id")
        endpoint, metadata = await self._locate(request.model, sequence, replica)
        if request.version and request.version not in metadata["versions"]:
            raise NotFoundError(f"{request.model!r} has no version {brief(request.version)}")
        async with self._transport.infer(endpoint, metadata, request, self._closing) as results:
            yield results

    async def _locate(
        self, model: str, sequence: object = None, replica: str | None = None
    ) -> tuple[Endpoint, dict[str, Any]]:
        """The next server in turn that has the model. One sequence's requests start at one."""
        if self._closing.done():
            raise RequestCancelledError("the client is closed")
        endpoints, errors = await self._transport.endpoints(), []
        if not (endpoints := [each for each in endpoints if replica in (None, str(each.target))]):
            raise UnavailableError(f"{replica} is no longer a replica")
        start = zlib.crc32(str(sequence).encode()) if sequence else next(self._turns)
        for step in range(len(endpoints)):
            endpoint = endpoints[(start + step) % len(endpoints)]
            # In a task of its own, since a caller who leaves must not cancel a gRPC call.
            found = await asyncio.shield(
                self._spawn(_caught(self._transport.metadata(endpoint, model)))
            )
            if not isinstance(found, TritonVLLMError):
                return endpoint, found
            errors.append(found)
        raise merge_errors([error for error in errors if error.retryable] or errors)

    async def close(self) -> None:
        if not self._closing.done():
            self._closing.set_result(None)
        self._wake()
        for group in list(self._groups.values()):
            group.close(RequestCancelledError("the client was closed"))
        while self._tasks:
            await asyncio.wait(self._tasks)
        await self._transport.close()

    def _wake(self) -> None:
        self.policy.has_reached_a_server = self._transport.has_reached_a_server
        for advance in list(self.waiting):
            advance()

    def _spawn(self, job: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        # In an empty context, or a shared task would keep its first caller's variables alive.
        task = self.loop.create_task(job, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


async def _caught(query: Awaitable[_T]) -> _T | TritonVLLMError:
    try:
        return await query
    except TritonVLLMError as error:
        return error
