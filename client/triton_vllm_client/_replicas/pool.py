"""All that a client holds on one event loop."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from triton_vllm_client._policy import FailurePolicy
from triton_vllm_client._replicas.group import Group
from triton_vllm_client._replicas.merge import collect
from triton_vllm_client._results import RetryReport
from triton_vllm_client._settings import Retry
from triton_vllm_client._transport.addresses import Endpoint
from triton_vllm_client._transport.base import Spawn, Transport
from triton_vllm_protocol.errors import RequestCancelledError, TritonVLLMError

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
        self._closed = False

    def group(self, model: str) -> Group:
        if self._closed:
            raise RequestCancelledError("the client is closed")
        if (group := self._groups.get(model)) is None:
            group = self._groups[model] = Group(
                self._transport, model, self._wake, lambda: self._groups.pop(model)
            )
        group.last_used = self.loop.time()
        return group

    async def models(self) -> list[str]:
        queries = [self._spawn(self._models_at(each)) for each in await self._transport.endpoints()]
        return sorted({name for names in await collect(queries, bool) for name in names})

    async def close(self) -> None:
        self._closed = True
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

    async def _models_at(self, endpoint: Endpoint) -> list[str] | TritonVLLMError:
        try:
            return await self._transport.models(endpoint)
        except TritonVLLMError as error:
            return error
