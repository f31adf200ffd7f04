"""A bound on what all open requests together may hold of one resource, such as bytes or pixels."""

import threading
from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Final, Self

_ONE_CALLERS_SHARE: Final = 0.75


class Budget:
    """The caller who holds least goes first, and none may take it all. Safe from any thread.

    A claim beyond a caller's share is granted once that caller holds nothing else.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._share = int(size * _ONE_CALLERS_SHARE)
        self._lock = threading.RLock()
        self._total = 0
        self._held = Counter[str]()
        self._waiting: dict[str, deque[Claim]] = {}

    def claim(self, caller: str, amount: int) -> "Claim":
        """Use it in a `with` block, and wait there for `granted`."""
        claim = Claim(self, caller, min(amount, self._share))
        with self._lock:
            self._waiting.setdefault(caller, deque()).append(claim)
            self._grant()
        return claim

    def shrink(self, claim: "Claim", amount: int) -> None:
        with self._lock:
            amount = min(amount, claim.amount)
            if not claim.granted.cancel():
                self._count(claim.caller, amount - claim.amount)
            claim.amount = amount
            self._grant()

    def _grant(self) -> None:
        while self._waiting:
            caller = min(self._waiting, key=self._held.__getitem__)
            claim = (line := self._waiting[caller])[0]
            fits = self._total + claim.amount <= self._size
            is_fair = self._held[caller] + claim.amount <= self._share
            if not (claim.granted.cancelled() or (fits and is_fair)):
                return
            line.popleft()
            del self._waiting[caller]
            if line:
                self._waiting[caller] = line  # behind the others who hold as much
            if claim.granted.set_running_or_notify_cancel():
                self._count(caller, claim.amount)
                claim.granted.set_result(None)

    def _count(self, caller: str, amount: int) -> None:
        self._total += amount
        self._held[caller] += amount
        if not self._held[caller]:
            del self._held[caller]


@dataclass(eq=False)
class Claim:
    budget: Budget
    caller: str
    amount: int
    granted: Future[None] = field(default_factory=Future)

    def shrink(self, amount: int) -> None:
        self.budget.shrink(self, amount)

    def release(self) -> None:
        self.shrink(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
