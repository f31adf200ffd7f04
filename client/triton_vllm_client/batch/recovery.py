"""Waiting out restarts and overload, and finding the row that keeps killing the engine."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

from triton_vllm_client import (
    Client,
    InvalidArgumentError,
    PermissionDeniedError,
    ResourceExhaustedError,
    TritonVLLMError,
)
from triton_vllm_client.batch.errors import JobError, RowError

_T = TypeVar("_T")

# How many such rows may run together, by the crashes that a row was open during. One crash
# accuses nobody. Going straight to one at a time would crawl through hundreds of innocent rows.
_COMPANY: Final = (None, None, 16, 1)
_ENGINE_STOPPED: Final = "the engine stopped"
_POLL_SECONDS: Final = 0.5
_LONGEST_PAUSE: Final = 5.0


class Recovery:
    """Every attempt passes through here, and takes a share of the concurrency."""

    def __init__(
        self, client: Client, concurrency: int, max_wait: float, say: Callable[[str], None]
    ) -> None:
        self.waiting_for: str | None = None  # for the progress display
        self._client = client
        self._capacity = self._free = concurrency
        self._max_wait = max_wait
        self._say = say
        self._turnstile = asyncio.Lock()  # first come, first served, so a large share gets its turn
        self._released = asyncio.Event()
        self._checking = asyncio.Lock()
        self._setback: TritonVLLMError | None = None  # set until the server is seen serving
        self._outages = 0
        self._stuck_since: float | None = None
        self._told_of_overload = False

    async def persist(self, attempt: Callable[[], Awaitable[_T]], label: str) -> _T:
        """Raise `JobError` if the server stays away, and another error if the row is at fault."""
        crashes = refusals = 0
        while True:
            company = _COMPANY[crashes]
            share = max(1, self._capacity // company) if company else 1
            await self._admit(share)
            outages = self._outages
            try:
                result = await attempt()
            except TritonVLLMError as error:
                failure = error
            else:
                self._stuck_since = self.waiting_for = None
                return result
            finally:
                self._free += share
                self._released.set()
            if await self._was_crash(failure, outages):
                crashes += 1
                self._stuck_since = None
                if crashes == len(_COMPANY):
                    raise RowError(f"this row keeps killing the engine, even alone: {failure}")
                if _COMPANY[crashes] == 1:
                    self._say(f"Trying {label} alone: it was open during {crashes} crashes.")
            else:
                refusals += 1
                await self._pause(failure, refusals)

    async def _admit(self, share: int) -> None:
        async with self._turnstile:
            while self._setback or self._free < share:
                if self._setback:
                    await self._until_serving()
                else:
                    self._released.clear()
                    await self._released.wait()
            self._free -= share

    async def _was_crash(self, failure: TritonVLLMError, outages_before: int) -> bool:
        """Wait until the server serves again. Raise what another attempt cannot mend."""
        if isinstance(failure, InvalidArgumentError):
            raise failure
        if isinstance(failure, PermissionDeniedError):
            raise JobError(f"the server refused the credentials: {failure.message}")
        if isinstance(failure, ResourceExhaustedError):
            return False
        # A server that is starting or stopping can also say that it has no such model.
        self._setback = failure
        await self._until_serving()
        crashed = failure.message.startswith(_ENGINE_STOPPED) or self._outages > outages_before
        if not crashed and not failure.retryable:
            raise failure
        return crashed

    async def _until_serving(self) -> None:
        async with self._checking:
            if self._setback and not await self._client.is_healthy():
                self._outages += 1
                await self._wait_out(self._setback.message)
            self._setback = None

    async def _wait_out(self, cause: str) -> None:
        started = time.monotonic()
        self.waiting_for = "waiting for the server"
        self._say(f"The server is not serving ({cause}). Waiting up to {self._max_wait:g} s.")
        while not await self._client.is_healthy():
            if time.monotonic() - started >= self._max_wait:
                raise self._gave_up("did not come back")
            await asyncio.sleep(_POLL_SECONDS)
        self.waiting_for = self._stuck_since = None
        self._say(f"The server is back after {time.monotonic() - started:.0f} s.")

    async def _pause(self, failure: TritonVLLMError, refusals: int) -> None:
        now = time.monotonic()
        self._stuck_since = self._stuck_since or now
        if now - self._stuck_since >= self._max_wait and self._free == self._capacity:
            raise self._gave_up(f"took no row ({failure.message})")
        if isinstance(failure, ResourceExhaustedError):
            self.waiting_for = "server overloaded"
            if not self._told_of_overload:
                self._say(f"The server is overloaded ({failure.message}). Slowing down.")
                self._told_of_overload = True
        longest = min(_LONGEST_PAUSE, 0.1 * 2 ** min(refusals, 10))
        await asyncio.sleep(random.uniform(longest / 2, longest))

    def _gave_up(self, what: str) -> JobError:
        return JobError(f"the server {what} within {self._max_wait:g} s (see --max-wait)")
