"""One call, through all its tries on whichever replicas take it."""

from __future__ import annotations

import asyncio
from collections import deque
from typing import TYPE_CHECKING

import msgspec

from triton_vllm_client._answer import Answer
from triton_vllm_client._search import Search
from triton_vllm_client._work import Work
from triton_vllm_protocol.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    RequestCancelledError,
    TritonVLLMError,
)
from triton_vllm_protocol.events import Event
from triton_vllm_protocol.requests import Request, Resume

if TYPE_CHECKING:
    from triton_vllm_client._relay import Checkpoints
    from triton_vllm_client._replicas.pool import Pool
    from triton_vllm_client._replicas.replica import Replica
    from triton_vllm_client._transport.link import Link


class Call:
    """A link pushes events in and never waits; one consumer takes them out.

    Only a call that must wait for a server has a task, and only one with a timeout has a timer.
    """

    def __init__(self, pool: Pool, work: Work, answer: Answer | Checkpoints | None = None) -> None:
        self.work = work
        self.encoded = work.encoded
        self.events: deque[Event] = deque()
        self.ended = False
        self.delivered = False  # set by the consumer once the caller has seen part of the answer
        self.deadline: float | None = None
        self._pool = pool
        self._answer = answer
        self._resume: list[Resume] | bytes | None = None
        self._version = 2 if work.newer_field else 1
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._search: Search | None = None
        self._searcher: asyncio.Task[None] | None = None
        self._place: tuple[Replica, Link, int] | None = None
        self._error: TritonVLLMError | None = None

    def start(self) -> None:
        if (timeout := self.work.timeout) is not None:
            if timeout == 0:
                return self._expire()
            self.deadline = self._pool.loop.time() + timeout
            self._timer = self._pool.loop.call_at(self.deadline, self._expire)
        if (replica := self._pool.group(self.work.model).choose(self.work, ())) is None:
            return self._begin_search()
        return self._send(replica)

    def news(self) -> asyncio.Future[None]:
        """Resolves at the next event, or at the end."""
        if self._waiter is not None and not self._waiter.done():
            raise RuntimeError("another task is already reading this stream")
        self._waiter = waiter = self._pool.loop.create_future()
        return waiter

    def raise_if_failed(self) -> None:
        if (error := self._error) is not None:
            raise error.copy()

    async def run(self) -> deque[Event]:
        """All the events of a call whose caller wants only the whole answer."""
        try:
            self.start()
            while not self.ended:
                await self.news()
        finally:
            self.abort()
        self.raise_if_failed()
        return self.events

    def abort(self, reason: str = "the request was aborted") -> None:
        if not self.ended and not self._pool.loop.is_closed():
            self.events.clear()
            self._end(RequestCancelledError(reason))

    def abort_soon(self) -> None:
        """For the garbage collector, which may run on any thread and between any two lines."""
        if not self._pool.loop.is_closed():
            self._pool.loop.call_soon_threadsafe(self.abort)

    def receive(self, event: Event) -> None:
        self.events.append(event)
        if (waiter := self._waiter) is not None:
            self._waiter = None
            if not waiter.done():
                waiter.set_result(None)

    def finish(self, error: TritonVLLMError | None) -> None:
        """The link is through with this try."""
        place, self._place = self._place, None
        if isinstance(error, FailedPreconditionError) and self._resume:
            broke = self._search and self._search.setback
            assert broke
            return self._end(broke.copy(f"{broke.message} (cannot be continued: {error.message})"))
        if error is None or place is None or not error.retryable:
            return self._end(error)
        replica, link, _ = place
        replica.report(error)
        if self._answer is not None and self._answer.is_whole_with(self.events):
            return self._end(None)
        self._search = self._search or Search(self._pool, self.work)
        if verdict := self._search.note_failure(replica, error, resuming=self.delivered):
            return self._end(verdict)
        return self._begin_search() if self._prepare_next_try(link) else self._end(error)

    def _prepare_next_try(self, link: Link) -> bool:
        """Start over if the caller has seen nothing, else go on from what has arrived."""
        if self._answer is None or not self.delivered:
            self.events.clear()
            if self._answer is not None:
                self._answer.reset()
            return True
        point, version = self._answer.resume_point(self.events), self._answer.resume_version()
        if not (self._pool.retry.continue_streams and link.can_resume and point and version):
            return False
        if self._search is not None and point != self._resume:
            self._search.note_progress()
        self._resume, self._version = point, version
        return True

    def _begin_search(self) -> None:
        self._search = self._search or Search(self._pool, self.work)
        self._pool.searching.add(self)
        self._searcher = self._pool.spawn(self._search_and_send(self._search))

    async def _search_and_send(self, search: Search) -> None:
        outcome = await search.find(resuming=self.delivered)
        self._searcher = None
        self._pool.searching.discard(self)
        if isinstance(outcome, TritonVLLMError):
            self._end(outcome)
        else:
            self._send(outcome)

    def _send(self, replica: Replica) -> None:
        link = replica.link
        assert link is not None  # only a connected replica is chosen
        assert replica.status is not None
        version = replica.status.protocol
        if self._resume:
            if version < self._version or not link.can_resume:
                return self._end(self._search and self._search.setback)
            # From the bytes, since the caller may have changed its messages meanwhile.
            request = msgspec.msgpack.decode(self.work.encoded, type=Request)
            request.resume = self._resume if version > 1 else self._resume[0]
            self.encoded = msgspec.msgpack.encode(request)
        elif version < self._version and link.can_resume:
            return self._end(
                FailedPreconditionError(f"{self.work.newer_field} needs a newer server")
            )
        try:
            self._place = (replica, link, link.submit(self))
        except TritonVLLMError as error:
            self._end(error)

    def _expire(self) -> None:
        message = f"no complete answer within {self.work.timeout:g} s"
        if self._search is not None and self._search.setback is not None:
            message += f"; the last try met: {self._search.setback.message}"
        self._end(DeadlineExceededError(message))

    def _end(self, error: TritonVLLMError | None) -> None:
        self.ended = True
        self._error = error
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if self._search is not None:
            self._search.release()
        if self._searcher is not None:
            self._searcher.cancel()
            self._searcher = None
            self._pool.searching.discard(self)
        if self._place is not None:
            _, link, number = self._place
            self._place = None
            link.abort(number)
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
