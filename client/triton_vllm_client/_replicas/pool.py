"""All that a client holds on one event loop."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Coroutine, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from triton_vllm_client._replicas.addresses import Address, Endpoint, Resolver
from triton_vllm_client._replicas.findings import collect
from triton_vllm_client._replicas.group import Group
from triton_vllm_client._search import QUARANTINE_PLACES
from triton_vllm_client._settings import TLS, Metadata, Retry
from triton_vllm_client._transport.dialler import Dialler
from triton_vllm_protocol.errors import RequestCancelledError, TritonVLLMError

if TYPE_CHECKING:
    from triton_vllm_client._call import Call

_T = TypeVar("_T")


class Pool:
    def __init__(
        self, addresses: Sequence[Address], retry: Retry, tls: TLS | None, metadata: Metadata
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.retry = retry
        self.searching: set[Call] = set()  # the calls that are on no link
        self.quarantines = {deaths: asyncio.Semaphore(n) for deaths, n in QUARANTINE_PLACES.items()}
        self._resolver = Resolver(addresses)
        self._dialler = Dialler(tls, metadata, retry.max_silence, self.spawn)
        self._groups: dict[str, Group] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False

    def group(self, model: str) -> Group:
        if (group := self._groups.get(model)) is None:
            if self._closed:
                raise RequestCancelledError("the client is closed")
            group = Group(self._dialler, self._resolver, model, lambda: self._groups.pop(model))
            self._groups[model] = group
        group.last_used = self.loop.time()
        return group

    def patience(self, *, resuming: bool) -> float:
        """How long a call may wait in all. A wrong address should not take minutes to show."""
        if resuming and self.retry.resume_wait is not None:
            return self.retry.resume_wait
        if self._dialler.has_reached_a_server or self.retry.max_wait == 0:
            return self.retry.max_wait
        return self.retry.connect_wait

    def spawn(self, job: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        # In an empty context, or a shared task would keep its first caller's variables alive.
        task = self.loop.create_task(job, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def models(self) -> list[str]:
        questions = [self.spawn(self._models_at(each)) for each in await self._resolver.endpoints()]
        return sorted({name for names in await collect(questions, bool) for name in names})

    async def _models_at(self, endpoint: Endpoint) -> list[str] | TritonVLLMError:
        try:
            return await self._dialler.models(endpoint)
        except TritonVLLMError as error:
            return error

    async def close(self) -> None:
        self._closed = True
        error = RequestCancelledError("the client was closed")
        for call in list(self.searching):
            call.abort(error.message)
        for group in list(self._groups.values()):
            group.close(error)
        while self._tasks:
            await asyncio.wait(self._tasks)
