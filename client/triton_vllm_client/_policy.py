"""The failure policy: what to retry, where, after how long, and when to give up.

It does no I/O and never sleeps. A call reports how each attempt ended, and asks for its next step.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Container
from typing import Final, NamedTuple, Protocol, TypeVar

from triton_vllm_client._settings import Retry
from triton_vllm_protocol.errors import Reason, TritonVLLMError, UnavailableError

MAX_CRASHES: Final = 4
QUARANTINE_SLOTS: Final = {2: 16, 3: 1}
"""A request that was open as several engines died may be the cause, but so may any beside it.
After two crashes such requests run 16 at a time, and after three, one at a time. So the one that
is given up after a fourth takes no other with it."""

_MIN_BACKOFF: Final = 0.05
_MAX_BACKOFF: Final = 2.0


class Target(Protocol):
    """A replica, as the policy sees it."""

    engine_restarts: int


_T = TypeVar("_T", bound=Target)


class Wait(NamedTuple):
    """Ask again after this long, or as soon as a replica or the quarantine changes."""

    seconds: float


class FailurePolicy:
    """What all the calls of a client share. `on_vacancy` says that the quarantine has changed."""

    def __init__(
        self, retry: Retry, clock: Callable[[], float], on_vacancy: Callable[[], object]
    ) -> None:
        self.retry = retry
        self.clock = clock
        self.on_vacancy = on_vacancy
        self.has_reached_a_server = False
        self.running: Counter[int] = Counter()  # attempts, by their call's crashes

    def admits(self, crashes: int) -> bool:
        return self.running[crashes] < QUARANTINE_SLOTS.get(crashes, math.inf)

    def max_wait(self, resuming: bool) -> float:
        if resuming and self.retry.resume_wait is not None:
            return self.retry.resume_wait
        if self.has_reached_a_server or self.retry.max_wait == 0:
            return self.retry.max_wait
        return self.retry.connect_wait  # a wrong address should not take minutes to show


class Attempts:
    """One call's history. A method that returns an error has given the call up."""

    def __init__(self, policy: FailurePolicy) -> None:
        self.error: TritonVLLMError | None = None  # the last thing that stood in its way
        self._policy = policy
        self._resuming = False
        self._running = False
        self._tried: set[Target] = set()
        self._backoff = _MIN_BACKOFF
        self._backoff_until = 0.0
        self._waited = 0.0
        self._waiting_since = policy.clock()
        self._crashes = 0
        self._dead_engines: set[tuple[Target, int]] = set()

    def next_step(
        self, choose: Callable[[Container[Target]], _T | TritonVLLMError | None]
    ) -> _T | Wait | TritonVLLMError:
        """`choose` gives a replica outside the given ones, or why all are out, or else None."""
        now = self._policy.clock()
        if self._tried and now >= self._backoff_until:
            self._tried.clear()
            self._backoff = min(2 * self._backoff, _MAX_BACKOFF)
        if not self._policy.admits(self._crashes):
            assert self.error is not None  # only a failure leads to quarantine
            note = "no turn came in the quarantine for requests under which engines stop"
            return self._wait_or_give_up(self.error.copy(f"{self.error.message} ({note})"), now)
        choice = choose(self._tried)
        if choice is None:  # it is backing off, or a first probe has yet to end
            return Wait(self._backoff_until - now if self._tried else math.inf)
        if isinstance(choice, TritonVLLMError):
            self.error = choice
            return self._wait_or_give_up(choice, now)
        if self.error is not None:
            self._waited += now - self._waiting_since
        self._running = True
        self._policy.running[self._crashes] += 1
        return choice

    def failed(
        self, replica: Target, error: TritonVLLMError, *, resuming: bool, progressed: bool
    ) -> TritonVLLMError | None:
        """An attempt ended with a retryable error. It `progressed` if the answer has grown."""
        self.release()
        self.error, self._resuming = error, resuming
        self._waiting_since = now = self._policy.clock()
        self._tried.add(replica)
        if error.reason == Reason.ENGINE_STOPPED:
            # A quick retry can meet the same dead engine again, before its server has noticed.
            self._dead_engines.add((replica, replica.engine_restarts))
            self._crashes = len(self._dead_engines)
            if self._crashes == MAX_CRASHES:
                note = f"given up, since {MAX_CRASHES} engines stopped under this request"
                return UnavailableError(f"{error.message} ({note})", Reason.KEEPS_CRASHING)
        if progressed:
            self._backoff = _MIN_BACKOFF
        left = self._wait_left(now)
        self._backoff_until = now + min(self._backoff * random.uniform(0.5, 1.5), left)
        return None if left > 0 else error

    def release(self) -> None:
        """The attempt is over, if one was running."""
        if self._running:
            self._running = False
            self._policy.running[self._crashes] -= 1
            if self._crashes in QUARANTINE_SLOTS:
                self._policy.on_vacancy()

    def _wait_or_give_up(self, error: TritonVLLMError, now: float) -> Wait | TritonVLLMError:
        left = self._wait_left(now)
        return Wait(left) if error.retryable and left > 0 else error

    def _wait_left(self, now: float) -> float:
        waited = self._waited + now - self._waiting_since
        return self._policy.max_wait(self._resuming) - waited
