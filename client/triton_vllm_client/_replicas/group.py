"""The replicas of one model."""

import asyncio
import contextlib
from collections.abc import Callable, Container
from typing import Final

from triton_vllm_client._policy import REBUILDING
from triton_vllm_client._replicas.affinity import Affinity
from triton_vllm_client._replicas.merge import collect, merge_errors, merge_statuses
from triton_vllm_client._replicas.replica import ProbeResult, Replica
from triton_vllm_client._request import PreparedRequest
from triton_vllm_client._transport.addresses import Endpoint
from triton_vllm_client._transport.base import Transport
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import (
    FailedPreconditionError,
    Reason,
    TritonVLLMError,
    UnavailableError,
)

LOOKUP_INTERVAL: Final = 5.0
IDLE_AFTER: Final = 30.0
_SETTLE_AFTER: Final = 1.0
"""How long the first replica to answer waits for the rest, lest it get a whole first burst."""


class Group:
    """Lives while the model is in use; an idle client holds no connection and sends no probe."""

    def __init__(
        self,
        transport: Transport,
        model: str,
        on_change: Callable[[], None],
        on_close: Callable[[], object],
    ) -> None:
        self._transport = transport
        self._model = model
        self._on_change = on_change
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._replicas: dict[Endpoint, Replica] = {}
        self._retiring: list[Replica] = []
        self._affinity = Affinity()
        self._resolved = asyncio.Event()
        self._closed_with: TritonVLLMError | None = None
        self._settled = False
        self._found = False  # some replica has had the model
        self.last_used = self._loop.time()
        self._lookups = transport.spawn(self._follow_addresses())

    def choose(
        self, request: PreparedRequest, avoid: Container[object]
    ) -> Replica | TritonVLLMError | None:
        """A replica, or why all are out. None if one is only avoided, or has yet to answer."""
        if not self._settled:
            return None
        able = [r for r in self._replicas.values() if r.supports(request)]
        if request.awaits_adapter and not (
            able := [r for r in able if not r.lacks(request.adapter)]
        ):
            coming = f"the adapter {request.adapter!r} has yet to reach a replica"
            return UnavailableError(coming, Reason.RECOVERING)
        if len(able) > 1 and (fingerprint := request.fingerprint):
            adapter = request.adapter
            same = (fingerprint, None)
            able = [
                r for r in able if not r.status or r.status.fingerprint(adapter) in same
            ] or able
        if candidates := [r for r in able if r.serving and r not in avoid]:
            return candidates[0] if len(candidates) == 1 else self._best(request, candidates)
        errors = [r.error for r in able if r.error is not None]
        if len(errors) < len(able):
            return None
        if (
            request.broken_by
            and len(able) < len(self._replicas)
            and not any(r.status for r in able)
        ):
            return FailedPreconditionError(f"no replica of {self._model!r} runs on this backend")
        permanent = [error for error in errors if not error.retryable]
        transient = [error for error in errors if error.retryable]
        transient.sort(key=lambda error: error.reason not in REBUILDING)  # the likeliest to end
        # A replica that once had the model may bring it back, though the others never had it.
        return merge_errors((transient or permanent) if self._found else (permanent or transient))

    def _best(self, request: PreparedRequest, candidates: list[Replica]) -> Replica:
        candidates = [r for r in candidates if not r.suspect] or candidates
        if adapter := request.adapter:
            holders = [r for r in candidates if r.status and adapter in r.status.adapters]
            candidates = holders or candidates
        best = min(r.state_rank for r in candidates)
        loads = {r.name: r.load for r in candidates if r.state_rank == best}
        name = self._affinity.choose(request, loads)
        return next(r for r in candidates if r.name == name)

    async def status(self) -> ModelStatus:
        queries = list((await self._ask_all()).values())
        return merge_statuses(await collect(queries, lambda status: status.healthy))

    async def statuses(self) -> dict[str, ModelStatus | None]:
        queries = await self._ask_all()
        with contextlib.suppress(TritonVLLMError):
            await collect(list(queries.values()), lambda status: status.healthy)
        results = {name: each.result() if each.done() else None for name, each in queries.items()}
        return {name: r if isinstance(r, ModelStatus) else None for name, r in results.items()}

    async def _ask_all(self) -> dict[str, asyncio.Future[ProbeResult]]:
        await self._resolved.wait()
        if self._closed_with is not None:
            raise self._closed_with.copy()
        return {replica.name: replica.ask() for replica in self._replicas.values()}

    def close(self, error: TritonVLLMError) -> None:
        if self._closed_with is None:
            self._closed_with = error
            self._on_close()
            self._lookups.cancel()
            self._resolved.set()
            for replica in (*self._replicas.values(), *self._retiring):
                replica.close(error)

    async def _follow_addresses(self) -> None:
        while True:
            self._adopt(await self._transport.endpoints())
            serving = any(replica.serving for replica in self._replicas.values())
            await asyncio.sleep(LOOKUP_INTERVAL if serving else LOOKUP_INTERVAL / 5)

    def _adopt(self, endpoints: list[Endpoint]) -> None:
        self._retiring = [replica for replica in self._retiring if not replica.watcher.done()]
        for endpoint in self._replicas.keys() - set(endpoints):
            self._retiring.append(gone := self._replicas.pop(endpoint))
            gone.retire()
        for endpoint in endpoints:
            if endpoint not in self._replicas:
                self._replicas[endpoint] = Replica(
                    self._transport, endpoint, self._model, self._after_probe
                )
        self._resolved.set()

    def _after_probe(self) -> None:
        replicas = self._replicas.values()
        if not self._found and any(replica.status is not None for replica in replicas):
            self._found = True
            self._loop.call_later(_SETTLE_AFTER, self._settle)
        self._settled |= all(replica.status or replica.error for replica in replicas)
        self._on_change()  # each call that waits for this model renews `last_used`
        now = self._loop.time()
        if any(replica.in_use for replica in (*replicas, *self._retiring)):
            self.last_used = now
        # A name that no server knows is forgotten sooner: callers may pass on anyone's typos.
        elif now - self.last_used > (IDLE_AFTER if self._found else IDLE_AFTER / 30):
            self.close(UnavailableError("the connection was idle"))

    def _settle(self) -> None:
        self._settled = True
        self._on_change()
