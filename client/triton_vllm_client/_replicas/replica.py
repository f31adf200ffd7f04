"""One model on one server, and the task that keeps watch on it."""

import asyncio
import contextlib
import random
from collections.abc import Callable
from typing import Final

from triton_vllm_client._replicas.addresses import Endpoint
from triton_vllm_client._transport.dialler import Dialler
from triton_vllm_client._transport.link import Link
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import (
    InternalError,
    RequestCancelledError,
    TritonVLLMError,
    UnavailableError,
)

PROBE_INTERVAL: Final = 1.0
STATUS_TIMEOUT: Final = 10.0
LINK_LIFETIME: Final = 60.0
"""Triton cannot free a reloaded model's old engine while a stream that has used it is open."""

_FIRST_RECONNECT: Final = 0.05
_SUSPECT_AFTER: Final = 3.0

Finding = ModelStatus | TritonVLLMError


class Replica:
    """Takes work only after a probe has found it serving, and until something says otherwise."""

    def __init__(
        self, dialler: Dialler, endpoint: Endpoint, model: str, on_probe: Callable[[], None]
    ) -> None:
        self.name = str(endpoint.dialled)
        self.link: Link | None = None
        self.status: ModelStatus | None = None  # the last that it gave
        self.error: TritonVLLMError | None = None  # why it takes no work
        self._dialler = dialler
        self._endpoint = endpoint
        self._model = model
        self._on_probe = on_probe
        self._old_links: dict[Link, asyncio.Task[None]] = {}
        self._others_requests = 0
        self._askers: list[asyncio.Future[Finding]] = []
        self._hurry = asyncio.Event()
        self._retired = False
        self.watcher = dialler.spawn(self._watch())

    @property
    def probed(self) -> bool:
        return self.status is not None or self.error is not None

    @property
    def serving(self) -> bool:
        return self.error is None and self.status is not None

    @property
    def suspect(self) -> bool:
        """Late with its probes: used only if no other replica is left."""
        return self.link is not None and self.link.silent_for >= _SUSPECT_AFTER

    @property
    def own_requests(self) -> int:
        current = 0 if self.link is None else len(self.link.calls)
        return current + sum(len(link.calls) for link in self._old_links)

    @property
    def in_use(self) -> bool:
        return bool(self.own_requests or self._askers)

    @property
    def load(self) -> int:
        return self.own_requests + self._others_requests

    def report(self, error: TritonVLLMError) -> None:
        """A request has learnt sooner than a probe could that this replica is out."""
        if isinstance(error, UnavailableError):
            self._take_out(error)

    def ask(self) -> asyncio.Future[Finding]:
        """The finding of a probe that starts after now."""
        loop = asyncio.get_running_loop()
        self._askers.append(finding := loop.create_future())
        late = UnavailableError(f"{self._endpoint} gave no status within {STATUS_TIMEOUT:g} s")
        timer = loop.call_later(STATUS_TIMEOUT, self._answer, [finding], late)
        finding.add_done_callback(lambda _: timer.cancel())
        self._hurry.set()
        return finding

    def retire(self) -> None:
        """Disconnect once the open requests have ended."""
        self._retired = True
        self._hurry.set()

    def close(self, error: TritonVLLMError) -> None:
        self.watcher.cancel()
        self._disconnect(error)

    def _take_out(self, error: TritonVLLMError) -> None:
        if self.serving:
            self.error = error
            self._hurry.set()

    def _disconnect(self, error: TritonVLLMError) -> None:
        self.error = error
        for link, watcher in list(self._old_links.items()):
            watcher.cancel()
            link.close(error)
        if self.link is not None:
            self.link.close(error)
        self._answer(self._askers, error)

    async def _watch(self) -> None:
        reconnect = _FIRST_RECONNECT
        try:
            while not self._retired or self.own_requests:
                self._hurry.clear()
                askers = self._askers.copy()
                self._answer(askers, await self._probe())
                del self._askers[: len(askers)]
                self._on_probe()
                if self.serving:
                    pause, reconnect = PROBE_INTERVAL, _FIRST_RECONNECT
                else:
                    pause = reconnect * random.uniform(0.5, 1)
                    reconnect = min(2 * reconnect, PROBE_INTERVAL)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause):
                        await self._hurry.wait()
        except asyncio.CancelledError:
            self._disconnect(RequestCancelledError("the client is shutting down"))
            raise
        self._disconnect(UnavailableError(f"{self._endpoint} is no longer in use"))

    async def _probe(self) -> Finding:
        finding: Finding
        try:
            if self.link is None or self.link.error is not None or self.link.age > LINK_LIFETIME:
                fresh = await self._dialler.connect(self._endpoint, self._model, self._take_out)
                self._see_out(self.link)
                self.link = fresh
            own_before = self.own_requests
            finding = await self.link.status()
        except TritonVLLMError as error:
            finding = self.error = error
        except Exception as cause:  # calls wait on this task, so it must outlive any surprise
            finding = self.error = InternalError(f"cannot probe {self._endpoint}: {cause!r}")
            finding.__cause__ = cause
        else:
            own = max(own_before, self.own_requests)
            self._others_requests = max(0, finding.open_requests - own)
            self.status = finding
            self.error = self.link.error or self._refusal(finding)
        if self.error is not None and self.link is not None and not self.link.calls:
            self.link.close(self.error)  # an idle stream would keep a stopping Triton alive
        return finding

    def _see_out(self, link: Link | None) -> None:
        async def keep_probing(link: Link) -> None:
            while link.error is None:  # or its slow calls would pass for silence
                with contextlib.suppress(TritonVLLMError):
                    await link.status()
                await asyncio.sleep(PROBE_INTERVAL)
            del self._old_links[link]

        if link is not None and link.error is None:
            link.retire()
            self._old_links[link] = self._dialler.spawn(keep_probing(link))

    def _refusal(self, status: ModelStatus) -> TritonVLLMError | None:
        if status.healthy:
            return None
        detail = f": {status.detail}" if status.detail else ""
        return UnavailableError(f"{self._model!r} on {self._endpoint} is {status.state}{detail}")

    @staticmethod
    def _answer(askers: list[asyncio.Future[Finding]], finding: Finding) -> None:
        for asker in askers:
            if not asker.done():
                asker.set_result(finding)
