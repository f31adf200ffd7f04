"""The failure policy: what to retry, where, after how long, and when to give up.

It does no I/O and never sleeps. A call reports how each attempt ended, and asks for its next step.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Final, NamedTuple, Protocol, TypeVar

from triton_vllm_client._results import RetryReport
from triton_vllm_client._settings import Retry
from triton_vllm_protocol.backoff import backoff
from triton_vllm_protocol.errors import Reason, TritonVLLMError, UnavailableError

MAX_CRASHES: Final = 4
QUARANTINE_SLOTS: Final = {2: 16, 3: 1}
"""A request that was open as several engines died may be the cause, but so may any beside it.
After two crashes such requests run 16 at a time, and after three, one at a time. So the one that
is given up after a fourth takes no other with it."""

REBUILD_WAIT: Final = 600.0
"""A request that was open as an engine stalled may stall any engine. So it stays with that replica
while the replica rebuilds, for up to as long as a load may take by default."""

REBUILDING: Final = (Reason.ENGINE_STOPPED, Reason.ENGINE_STALLED, Reason.RECOVERING)
"""The reasons which say that a new engine is on its way."""

_LAST_TRY: Final = MAX_CRASHES - 1
_MIN_BACKOFF: Final = 0.05
_MAX_BACKOFF: Final = 2.0


class EngineLoadingError(UnavailableError):
    """A replica's last probe has found it loading a new engine, and making progress."""


class Destination(Protocol):
    """A replica, as the policy sees it."""

    engine_restarts: int
    outages: int  # how often it has stopped answering probes

    @property
    def stays_in_service(self) -> bool: ...


_T = TypeVar("_T", bound=Destination)
Choose = Callable[[Container[Destination]], _T | TritonVLLMError | None]
"""Gives a replica other than those named, or why all are out, or else None."""


class Wait(NamedTuple):
    """Ask again after this long, or as soon as a replica or the quarantine changes."""

    seconds: float


class _AllBut(NamedTuple):
    spared: Destination

    def __contains__(self, replica: object) -> bool:
        return replica is not self.spared


@dataclass
class FailurePolicy:
    """What all the calls of a client share. `on_vacancy` says that the quarantine has changed."""

    retry: Retry
    clock: Callable[[], float]
    on_vacancy: Callable[[], object]
    on_retry: Callable[[RetryReport], object]

    def __post_init__(self) -> None:
        self.has_reached_a_server = False
        self.running: Counter[int] = Counter()  # attempts, by their call's crashes
        self.isolated: set[Attempts] = set()  # calls of a batch job that must run with no other
        self.last_progress = -math.inf  # when a call last got further, if only towards its verdict

    def admits(self, crashes: int) -> bool:
        if self.isolated:
            return crashes == _LAST_TRY and not self.running.total()
        return self.running[crashes] < QUARANTINE_SLOTS.get(crashes, math.inf)

    def wait_left(self, waited: float, resuming: bool, is_rebuilding: bool) -> float:
        retry = self.retry
        if retry.batch_job:  # its calls wait for each other, which is no fault of the server's
            if self.running.total():
                return math.inf
            waited = min(waited, self.clock() - self.last_progress)
        if resuming and retry.resume_wait is not None:
            return retry.resume_wait - waited
        if is_rebuilding and retry.max_wait:
            return max(retry.max_wait, retry.resume_wait or 0) - waited
        if self.has_reached_a_server or retry.max_wait == 0:
            return retry.max_wait - waited
        return retry.connect_wait - waited  # a wrong address should not take minutes to show


class Attempts:
    """One call's history. A method that returns an error has given the call up."""

    def __init__(self, policy: FailurePolicy, request_id: str, has_fallback: bool = False) -> None:
        self.error: TritonVLLMError | None = None  # the last thing that stood in its way
        self._policy = policy
        self._request_id, self._has_fallback = request_id, has_fallback
        self._running = self._resuming = self._restarted = self._in_outage = False
        self._report_due = False
        self._tried: set[Destination] = set()
        self._unloadable: set[Destination] = set()
        self._stalled: Destination | None = None
        self._rounds = 1  # of tries at all replicas
        self._backoff_until = self._stalled_at = 0.0
        self._waited = 0.0
        self._waiting_since = policy.clock()
        self._crashes = self._crashes_when_sent = 0
        self._dead_engines: set[tuple[Destination, int, int]] = set()
        self._lost_servers: set[tuple[Destination, int]] = set()

    def next_step(self, choose: Choose[_T]) -> _T | Wait | TritonVLLMError:
        step = self._count_crashes() or self._decide(choose)
        if self._report_due and self.error and not isinstance(step, TritonVLLMError):
            alone = self._crashes == _LAST_TRY
            facts = (self._in_outage, self._crashes, alone, self._restarted)
            self._policy.on_retry(RetryReport(self._request_id, self.error, *facts))
            self._report_due = self._restarted = False
        return step

    def failed(
        self, replica: Destination, error: TritonVLLMError, *, resuming: bool, progressed: bool
    ) -> TritonVLLMError | None:
        """An attempt ended with a retryable error. It `progressed` if the answer has grown."""
        self._release(progressed)
        self.error, self._resuming, self._report_due = error, resuming, True
        if error.reason == Reason.KEEPS_CRASHING:  # a gateway has been through all this
            return error
        self._tried.add(replica)
        if error.reason == Reason.LOAD_FAILED:
            self._unloadable.add(replica)
        # Sets, since a quick retry can meet the same dead engine before its server has noticed.
        if error.reason in (Reason.ENGINE_STOPPED, Reason.ENGINE_STALLED):
            self._dead_engines.add((replica, replica.outages, replica.engine_restarts))
        elif error.reason == Reason.CONNECTION_LOST and self._policy.retry.batch_job:
            self._lost_servers.add((replica, replica.outages))
        if error.reason == Reason.ENGINE_STALLED:
            self._stalled, self._stalled_at = replica, self._policy.clock()
        verdict = self._count_crashes()
        if progressed:
            self._rounds = 1
        left = self._wait_left()
        pause = backoff(self._rounds, _MIN_BACKOFF, _MAX_BACKOFF) * random.uniform(0.5, 1.5)
        self._backoff_until = self._policy.clock() + min(pause, left)
        return verdict or (None if left > 0 else error)

    def may_start_over(self) -> bool:
        """Whether a stream that cannot be continued is sent again, though its caller has text."""
        if self._policy.retry.batch_job:
            self._release(progressed=False)
            self._report_due = self._restarted = True
        return self._restarted

    def ended(self, *, answered: bool) -> None:
        self._release(answered)
        if self in self._policy.isolated:
            self._policy.isolated.remove(self)
            self._policy.on_vacancy()

    def _decide(self, choose: Choose[_T]) -> _T | Wait | TritonVLLMError:
        now = self._policy.clock()
        if self._tried and now >= self._backoff_until:
            self._tried.clear()
            self._rounds += 1
        if not self._policy.admits(self._crashes):
            if self.error is None:  # it is only making way for an isolated call
                return Wait(math.inf)
            note = "no turn came in the quarantine for requests under which engines stop"
            return self._wait_or_give_up(self.error.copy(f"{self.error.message} ({note})"))
        if (stalled := self._stalled_replica(now)) is None:
            choice = choose(self._tried)
        elif self._tried:
            choice = None
        elif (choice := choose(_AllBut(stalled))) is None:  # others serve, so this is no outage
            self._waiting_since = now
            return Wait(_MAX_BACKOFF)
        if choice is None:  # it is backing off, or a first probe has yet to end
            return Wait(self._backoff_until - now if self._tried else math.inf)
        if isinstance(choice, TritonVLLMError):
            self._report_due |= not self._in_outage
            self.error, self._in_outage = choice, True
            is_owed = self._resuming or (self._dead_engines and not self._has_fallback)
            if isinstance(choice, EngineLoadingError) and is_owed:
                self._waiting_since = now  # on a GPU that can take many minutes
            return self._wait_or_give_up(choice)
        if self.error and self.error.reason == Reason.LOAD_FAILED and choice in self._unloadable:
            return self.error  # such a replica is chosen last, so no other is left
        if self.error is not None:
            self._waited += now - self._waiting_since
        self._running, self._in_outage, self._crashes_when_sent = True, False, self._crashes
        self._policy.running[self._crashes] += 1
        return choice

    def _stalled_replica(self, now: float) -> Destination | None:
        """The one replica that may have this call, if there is such."""
        replica = self._stalled
        is_due = replica and replica.stays_in_service and now < self._stalled_at + REBUILD_WAIT
        return replica if is_due else None

    def _count_crashes(self) -> TritonVLLMError | None:
        if self.error is None:
            return None
        # Only a later probe tells a server that died from a connection that was cut.
        lost = sum(replica.outages > before for replica, before in self._lost_servers)
        crashes = min(len(self._dead_engines) + lost, self._crashes_when_sent + 1)
        if crashes > self._crashes:
            self._crashes, self._report_due = crashes, True
            self._policy.last_progress = self._policy.clock()
        if crashes == _LAST_TRY and self._policy.retry.batch_job:
            self._policy.isolated.add(self)
        if crashes < MAX_CRASHES:
            return None
        note = f"given up, since {MAX_CRASHES} engines stopped under this request"
        return UnavailableError(f"{self.error.message} ({note})", Reason.KEEPS_CRASHING)

    def _release(self, progressed: bool) -> None:
        if self._running:
            self._running = False
            self._waiting_since = now = self._policy.clock()
            self._policy.running[self._crashes] -= 1
            if progressed:
                self._policy.last_progress = now
            if self._crashes in QUARANTINE_SLOTS or self._policy.isolated:
                self._policy.on_vacancy()

    def _wait_or_give_up(self, error: TritonVLLMError) -> Wait | TritonVLLMError:
        left = self._wait_left()
        return Wait(left) if error.retryable and left > 0 else error

    def _wait_left(self) -> float:
        waited = self._waited + self._policy.clock() - self._waiting_since
        is_rebuilding = self.error is not None and self.error.reason in REBUILDING
        is_rebuilding &= not self._has_fallback
        return self._policy.wait_left(waited, self._resuming, is_rebuilding)
