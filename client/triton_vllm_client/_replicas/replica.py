"""One model on one server, and the task that keeps watch on it."""

import asyncio
import contextlib
import random
from collections.abc import Callable
from typing import Final

from triton_vllm_client._policy import EngineLoadingError
from triton_vllm_client._replicas.merge import rank_state
from triton_vllm_client._request import PreparedRequest
from triton_vllm_client._transport.addresses import Endpoint
from triton_vllm_client._transport.base import Link, Receiver, Transport
from triton_vllm_protocol.backoff import backoff
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import (
    InternalError,
    NotFoundError,
    Reason,
    RequestCancelledError,
    TritonVLLMError,
    UnavailableError,
)
from triton_vllm_protocol.sizes import check_size

PROBE_INTERVAL: Final = 1.0
STATUS_TIMEOUT: Final = 10.0
LINK_LIFETIME: Final = 60.0
"""Triton cannot free a reloaded model's old engine while a stream that has used it is open."""

_FIRST_RECONNECT: Final = 0.05
_SUSPECT_AFTER: Final = 3.0

ProbeResult = ModelStatus | TritonVLLMError


class Replica:
    """Takes work only after a probe has found it serving, and until something says otherwise."""

    def __init__(
        self, transport: Transport, endpoint: Endpoint, model: str, on_probe: Callable[[], None]
    ) -> None:
        self.name = str(endpoint.target)
        self.link: Link | None = None
        self.status: ModelStatus | None = None  # the last that it gave
        self.error: TritonVLLMError | None = None  # why it takes no work
        self.engine_restarts = self.outages = 0
        self._answering = False
        self._transport = transport
        self._endpoint = endpoint
        self._model = model
        self._on_probe = on_probe
        self._links: list[Link] = []  # with those that only finish their calls
        self._others_requests = 0
        self._status_waiters: list[asyncio.Future[ProbeResult]] = []
        self._probe_now = asyncio.Event()
        self._retired = False
        self.watcher = transport.spawn(self._watch())

    @property
    def serving(self) -> bool:
        return self.error is None and self.status is not None

    @property
    def suspect(self) -> bool:
        """Late with its probes: used only if no other replica is left."""
        return self.link is not None and self.link.silent_for >= _SUSPECT_AFTER

    @property
    def stays_in_service(self) -> bool:
        """It takes requests, or will once its engine is rebuilt."""
        if self._retired or not self._answering or self.status is None:
            return False
        return self.status.healthy or self.status.state == "recovering"

    @property
    def state_rank(self) -> int:
        """Lower is sooner ready. A request of ours wakes it before any probe can tell."""
        state = self.status.state if self.status else ""
        return rank_state("waking" if state == "sleeping" and self.own_requests else state)

    @property
    def own_requests(self) -> int:
        return sum(len(link.calls) for link in self._links)

    @property
    def in_use(self) -> bool:
        return bool(self.own_requests or self._status_waiters)

    @property
    def load(self) -> int:
        return self.own_requests + self._others_requests

    def supports(self, request: PreparedRequest) -> bool:
        """Only a carrier can continue a stream."""
        return request.broken_by is None or self.link is None or self.link.has_carrier

    def lacks(self, adapter: str | None) -> bool:
        status = self.status if self.serving else None
        return status is not None and adapter not in status.adapters + status.broken_adapters

    def submit(self, call: Receiver) -> tuple[Link, int]:
        assert self.link and self.status  # it is serving
        if most := self.status.max_request_bytes:  # a larger message would end the whole stream
            check_size("the request", len(call.request.encoded), "--max-body-bytes", most)
        return self.link, self.link.submit(call)

    def report(self, error: TritonVLLMError) -> None:
        """A request has learnt sooner than a probe could that this replica is out."""
        is_about_others = error.reason in (Reason.LOAD_FAILED, Reason.KEEPS_CRASHING)
        if isinstance(error, UnavailableError) and not is_about_others:
            self._mark_down(error)

    def ask(self) -> asyncio.Future[ProbeResult]:
        """The result of a probe that starts after now."""
        loop = asyncio.get_running_loop()
        self._status_waiters.append(result := loop.create_future())
        late = UnavailableError(f"{self._endpoint} gave no status within {STATUS_TIMEOUT:g} s")
        busy = loop.call_later(STATUS_TIMEOUT / 2, self._answer_if_only_busy, result)
        timer = loop.call_later(STATUS_TIMEOUT, self._answer, [result], late)
        result.add_done_callback(lambda _: busy.cancel())
        result.add_done_callback(lambda _: timer.cancel())
        self._probe_now.set()
        return result

    def retire(self) -> None:
        """Disconnect once the open requests have ended."""
        self._retired = True
        self._probe_now.set()

    def close(self, error: TritonVLLMError) -> None:
        self.watcher.cancel()
        self._disconnect(error)

    def _answer_if_only_busy(self, waiter: asyncio.Future[ProbeResult]) -> None:
        """A probe waits behind a large reply, or for our own loop. The link is not silent then."""
        if self.status is not None and self.serving and not self.suspect:
            self._answer([waiter], self.status)

    def _mark_down(self, error: TritonVLLMError) -> None:
        if self.serving:
            self.error = error
            self._probe_now.set()

    def _disconnect(self, error: TritonVLLMError) -> None:
        self.error = error
        for link in self._links:
            link.close(error)
        self._answer(self._status_waiters, error)

    async def _watch(self) -> None:
        failures = 0
        try:
            while not self._retired or self.own_requests:
                self._probe_now.clear()
                waiters = self._status_waiters.copy()
                self._answer(waiters, await self._probe())
                del self._status_waiters[: len(waiters)]
                self._on_probe()
                failures = 0 if self.serving else failures + 1
                soon = backoff(failures, _FIRST_RECONNECT, PROBE_INTERVAL) * random.uniform(0.5, 1)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(soon or PROBE_INTERVAL):
                        await self._probe_now.wait()
        except asyncio.CancelledError:
            self._disconnect(RequestCancelledError("the client is shutting down"))
            raise
        self._disconnect(UnavailableError(f"{self._endpoint} is no longer in use"))

    async def _probe(self) -> ProbeResult:
        result: ProbeResult
        try:
            if self.link is None or self.link.error is not None or self.link.age > LINK_LIFETIME:
                fresh = await self._transport.connect(self._endpoint, self._model, self._mark_down)
                if self.link is not None:
                    self.link.retire()
                self._links = [*(link for link in self._links if link.error is None), fresh]
                self.link = fresh
            own_before = self.own_requests
            result = await self.link.status()
        except TritonVLLMError as error:
            result = self.error = error
            if isinstance(error, NotFoundError) and self.status and not self.status.removed:
                away = f"{self._endpoint} is stopping, or loading {self._model!r} anew"
                result = self.error = UnavailableError(away)
        except Exception as cause:  # calls wait on this task, so it must outlive any surprise
            result = self.error = InternalError(f"cannot probe {self._endpoint}: {cause!r}")
            result.__cause__ = cause
        else:
            own = max(own_before, self.own_requests)
            self._others_requests = max(0, result.open_requests - own)
            self.status, self.engine_restarts = result, result.engine_restarts
            self.error = self.link.error or self._refusal(result)
        self.outages += self._answering and not isinstance(result, ModelStatus)
        self._answering = isinstance(result, ModelStatus)
        if self.error is not None and self.link is not None and not self.link.calls:
            self.link.close(self.error)  # an idle stream would keep a stopping Triton alive
        return result

    def _refusal(self, status: ModelStatus) -> TritonVLLMError | None:
        if status.healthy or status.state == "failed":  # a request makes that one try again
            return None
        detail = f": {status.detail}" if status.detail else ""
        return (EngineLoadingError if status.is_loading else UnavailableError)(
            f"{self._model!r} on {self._endpoint} is {status.state}{detail}",
            Reason.RECOVERING if status.state == "recovering" else "",
        )

    @staticmethod
    def _answer(waiters: list[asyncio.Future[ProbeResult]], result: ProbeResult) -> None:
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(result)
