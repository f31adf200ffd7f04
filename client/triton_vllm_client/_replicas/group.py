"""The replicas of one model."""

import asyncio
import contextlib
from collections.abc import Callable, Container
from typing import Final

from triton_vllm_client._replicas.addresses import Endpoint, Resolver
from triton_vllm_client._replicas.affinity import Affinity
from triton_vllm_client._replicas.findings import collect, merge_errors, merge_statuses
from triton_vllm_client._replicas.replica import Finding, Replica
from triton_vllm_client._transport.dialler import Dialler
from triton_vllm_client._work import Work
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import TritonVLLMError, UnavailableError

LOOKUP_INTERVAL: Final = 5.0
IDLE_AFTER: Final = 30.0
_HEAD_START: Final = 1.0
"""How long the first replica to answer waits for the rest, lest it get a whole first burst."""


class Group:
    """Lives while the model is in use; an idle client holds no connection and sends no probe."""

    def __init__(
        self, dialler: Dialler, resolver: Resolver, model: str, on_close: Callable[[], object]
    ) -> None:
        self._dialler = dialler
        self._resolver = resolver
        self._model = model
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._replicas: dict[Endpoint, Replica] = {}
        self._retiring: list[Replica] = []
        self._affinity = Affinity()
        self._changed = asyncio.Event()
        self._closed_with: TritonVLLMError | None = None
        self._settled = False
        self._found = False  # some replica has had the model
        self._waiters = 0
        self.last_used = self._loop.time()
        self._keeper = dialler.spawn(self._follow_addresses())

    def choose(self, work: Work, avoid: Container[Replica]) -> Replica | None:
        if not self._settled:
            return None
        candidates = [r for r in self._replicas.values() if r.serving and r not in avoid]
        if len(candidates) > 1:
            candidates = [r for r in candidates if not r.suspect] or candidates
            if adapter := work.adapter:
                holders = [r for r in candidates if r.status and adapter in r.status.adapters]
                candidates = holders or candidates
            return self._affinity.choose(work, candidates)
        return candidates[0] if candidates else None

    def obstacle(self) -> TritonVLLMError | None:
        """Why no replica can be chosen, or None while one has yet to answer."""
        errors = [r.error for r in self._replicas.values() if r.error is not None]
        if not errors or len(errors) < len(self._replicas):
            return None
        lasting = [error for error in errors if not error.retryable]
        passing = [error for error in errors if error.retryable]
        # A replica that once had the model may bring it back, though the others never had it.
        return merge_errors((passing or lasting) if self._found else (lasting or passing))

    async def change(self, timeout: float | None) -> None:
        """Wait until a probe has ended."""
        self._waiters += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._changed.wait()
        finally:
            self._waiters -= 1

    async def status(self) -> ModelStatus:
        questions = list((await self._ask_all()).values())
        return merge_statuses(await collect(questions, lambda status: status.healthy))

    async def statuses(self) -> dict[str, ModelStatus | None]:
        questions = await self._ask_all()
        with contextlib.suppress(TritonVLLMError):
            await collect(list(questions.values()), lambda status: status.healthy)
        findings = {
            name: asked.result() if asked.done() else None for name, asked in questions.items()
        }
        return {name: f if isinstance(f, ModelStatus) else None for name, f in findings.items()}

    async def _ask_all(self) -> dict[str, asyncio.Future[Finding]]:
        while not self._replicas and self._closed_with is None:
            await self.change(None)
        if self._closed_with is not None:
            raise merge_errors([self._closed_with])
        return {replica.name: replica.ask() for replica in self._replicas.values()}

    def close(self, error: TritonVLLMError) -> None:
        if self._closed_with is None:
            self._closed_with = error
            self._on_close()
            self._keeper.cancel()
            for replica in (*self._replicas.values(), *self._retiring):
                replica.close(error)
            self._announce()

    async def _follow_addresses(self) -> None:
        while True:
            self._adopt(await self._resolver.endpoints())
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
                    self._dialler, endpoint, self._model, self._after_probe
                )
        self._announce()

    def _after_probe(self) -> None:
        replicas = self._replicas.values()
        if not self._found and any(replica.status is not None for replica in replicas):
            self._found = True
            self._loop.call_later(_HEAD_START, self._settle)
        if all(replica.probed for replica in replicas):
            self._settled = True
        now = self._loop.time()
        if self._waiters or any(r.in_use for r in (*replicas, *self._retiring)):
            self.last_used = now
        # A name that no server knows is forgotten sooner: callers may pass on anyone's typos.
        elif now - self.last_used > (IDLE_AFTER if self._found else IDLE_AFTER / 30):
            self.close(UnavailableError("the connection was idle"))
        self._announce()

    def _settle(self) -> None:
        self._settled = True
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
