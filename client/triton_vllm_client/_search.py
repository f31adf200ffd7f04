"""Finds a replica for a call that cannot be sent at once, or must be sent again."""

from __future__ import annotations

import asyncio
import random
from typing import TYPE_CHECKING, Final

from triton_vllm_client._work import Work
from triton_vllm_protocol.errors import Reason, TritonVLLMError, UnavailableError

if TYPE_CHECKING:
    from triton_vllm_client._replicas.pool import Pool
    from triton_vllm_client._replicas.replica import Replica

QUARANTINE_PLACES: Final = {2: 16, 3: 1}
MAX_ENGINE_DEATHS: Final = 4
"""A request that was open as several engines died may be the cause, but so may any beside it.
After two deaths such requests run 16 at a time, and after three, one at a time. So the one that
is given up after a fourth takes no other with it."""

_FIRST_PAUSE: Final = 0.05
_LONGEST_PAUSE: Final = 2.0


class Search:
    """What a call has been through, and how much patience it has left."""

    def __init__(self, pool: Pool, work: Work) -> None:
        self.setback: TritonVLLMError | None = None
        self._pool = pool
        self._work = work
        self._tried: set[Replica] = set()
        self._pause = _FIRST_PAUSE
        self._waited = 0.0
        self._engine_deaths = 0
        self._last_dead_engine: tuple[Replica, int] | None = None
        self._quarantine: asyncio.Semaphore | None = None

    def note_failure(
        self, replica: Replica, error: TritonVLLMError, *, resuming: bool
    ) -> TritonVLLMError | None:
        """Returns the error to end the call with, or None if it may be tried again."""
        self.release()
        self.setback = error
        self._tried.add(replica)
        # A quick retry can meet the same dead engine again, before its server has noticed.
        engine = (replica, replica.status.engine_restarts if replica.status else 0)
        if error.reason == Reason.ENGINE_STOPPED and engine != self._last_dead_engine:
            self._last_dead_engine = engine
            self._engine_deaths += 1
            if self._engine_deaths == MAX_ENGINE_DEATHS:
                note = f"given up, since {MAX_ENGINE_DEATHS} engines stopped under this request"
                return UnavailableError(f"{error.message} ({note})", Reason.KEEPS_CRASHING)
        return error if self._waited >= self._pool.patience(resuming=resuming) else None

    def note_progress(self) -> None:
        self._pause = _FIRST_PAUSE

    async def find(self, *, resuming: bool) -> Replica | TritonVLLMError:
        if (quarantine := self._pool.quarantines.get(self._engine_deaths)) is not None:
            await quarantine.acquire()
            self._quarantine = quarantine
        began = self._pool.loop.time()
        try:
            return await self._find(began - self._waited, resuming)
        finally:
            if self.setback is not None:
                self._waited += self._pool.loop.time() - began

    def release(self) -> None:
        if self._quarantine is not None:
            self._quarantine.release()
            self._quarantine = None

    async def _find(self, since: float, resuming: bool) -> Replica | TritonVLLMError:
        pool, work = self._pool, self._work

        def patience() -> float:
            return since + pool.patience(resuming=resuming) - pool.loop.time()

        if self._tried:
            if (untried := pool.group(work.model).choose(work, self._tried)) is not None:
                return untried
            await asyncio.sleep(min(self._pause * random.uniform(0.5, 1.5), patience()))
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._tried.clear()
        while (replica := (group := pool.group(work.model)).choose(work, ())) is None:
            if (obstacle := group.obstacle()) is None:
                await group.change(None)
                continue
            self.setback = obstacle
            if not obstacle.retryable or patience() <= 0:
                return obstacle
            await group.change(patience())
        return replica
