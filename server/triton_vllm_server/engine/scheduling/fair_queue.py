"""Callers take turns, by the tokens that each has used. This module needs no vLLM.

vLLM's own priorities are fixed as a request arrives, before anyone knows what it will use. So a
request's priority only carries its *lane*, a caller's work of one class, and its place there.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

_PLACE_BITS: Final = 32
_BACKGROUND: Final = 1 << 30
_WEIGHTS: Final = 1 << 7  # a lane's lowest bits

BACKGROUND_SHARE: Final = 0.1
"""Of the tokens, about what background work gets while interactive work would take them all."""
_CREDIT_FOR_A_TURN: Final = 64
PATIENCE: Final = 0.1
"""Seconds until a caller takes a slot from one that has more. Most are freed sooner, at no cost."""


def ticket(caller: str, priority: int, *, background: bool, weight: int = 1) -> int:
    lane = hash(caller) * _WEIGHTS % _BACKGROUND + weight + background * _BACKGROUND
    return (lane << _PLACE_BITS) + priority + (1 << _PLACE_BITS - 1)


def lane_of(request: Any) -> int:
    return int(request.priority >> _PLACE_BITS)


def is_background(lane: int) -> bool:
    return lane >= _BACKGROUND


def _weight(lane: int) -> int:
    """A lane of weight 3 is charged a third of what it uses."""
    return lane % _WEIGHTS


class FairQueue:
    """With the methods of vLLM's `RequestQueue`. Requests order themselves by priority and age."""

    def __init__(self, longest_lead: int) -> None:
        """No caller counts as further ahead than `longest_lead` tokens, so old use is forgiven."""
        self._longest_lead = longest_lead
        self._waiting: dict[int, list[Any]] = {}  # a heap for each lane
        self._members: set[Any] = set()
        self._interactive = 0
        self._used: dict[int, float] = {}
        self._promised = Counter[int]()  # to the requests admitted in the step being planned
        self._clocks = [0.0, 0.0]  # by class: what a caller who had always been there has used
        self._background_credit = 0.0
        self._protected: set[Any] = set()  # background requests that were given a turn

    def add_request(self, request: Any) -> None:
        lane = lane_of(request)
        if lane not in self._waiting:  # nobody saves up turns by staying away
            self._used[lane] = max(self._used.get(lane, 0.0), self._clocks[is_background(lane)])
        heapq.heappush(self._waiting.setdefault(lane, []), request)
        self._members.add(request)
        self._interactive += not is_background(lane)

    prepend_request = add_request  # its age keeps its place

    def prepend_requests(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self.add_request(request)

    def peek_request(self) -> Any:
        return self._waiting[self._next_lane()][0]

    def pop_request(self) -> Any:
        lane = self._next_lane()
        self.remove_request(request := self._waiting[lane][0])
        self._promised[lane] += request.num_tokens
        if is_background(lane) and self._is_backgrounds_turn():
            self._protected.add(request)
            self._background_credit -= _CREDIT_FOR_A_TURN
        return request

    def remove_request(self, request: Any) -> None:
        """It stays in its heap until it is on top, so that a thousand aborts cost little."""
        if request not in self._members:
            return
        self._members.remove(request)
        lane = lane_of(request)
        self._interactive -= not is_background(lane)
        heap = self._waiting[lane]
        while heap and heap[0] not in self._members:
            heapq.heappop(heap)
        if not heap:
            del self._waiting[lane]

    def remove_requests(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self.remove_request(request)

    def __len__(self) -> int:
        return len(self._members)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._members)

    def lanes(self, running: Iterable[Any]) -> set[int]:
        return {*map(lane_of, running), *self._waiting}

    def charge(self, tokens: Counter[int]) -> None:
        """Count one step's tokens, by lane."""
        self._promised.clear()
        by_class = [0, 0]
        for lane, count in tokens.items():
            clock = self._clocks[is_background(lane)]
            used = self._used.get(lane, clock) + count / _weight(lane)
            self._used[lane] = min(used, clock + self._longest_lead)
            by_class[is_background(lane)] += count
        active = tokens.keys() | self._waiting.keys()
        for background, total in enumerate(by_class):
            if total:
                lanes = [lane for lane in active if is_background(lane) == background]
                least = min(
                    (self._used[each] for each in lanes if each in self._waiting), default=0
                )
                share = total / sum(map(_weight, lanes))
                self._clocks[background] = max(self._clocks[background] + share, least)
        self._used = {
            lane: used
            for lane, used in self._used.items()
            if lane in active or used > self._clocks[is_background(lane)]
        }
        self._note_background(*by_class)

    def must_yield(
        self, running: Sequence[Any], may_yield: Sequence[Any], shortfall: int, now: float
    ) -> list[Any]:
        """The running requests to preempt, for up to `shortfall` of those that wait."""
        head = self.peek_request()
        lane = lane_of(head)
        # Those that lose least.
        candidates = sorted(may_yield, key=lambda each: each.num_computed_tokens)
        candidates = [each for each in candidates if each not in self._protected]
        if not is_background(lane) and (
            background := [each for each in candidates if is_background(lane_of(each))]
        ):
            return background[:shortfall]
        if now - head.arrival_time < PATIENCE:
            return []
        slots = Counter(map(lane_of, running))
        rivals = (
            each for each in candidates if is_background(lane_of(each)) == is_background(lane)
        )

        def share(lane: int, change: int) -> float:
            return (slots[lane] + change) / _weight(lane)

        richest = max(rivals, key=lambda each: share(lane_of(each), -1), default=None)
        if richest is None or share(rich := lane_of(richest), -1) < share(lane, +1):
            return []
        return [richest] if self._used.get(rich, 0) > self._used[lane] else []

    def interactive_count(self) -> int:
        return self._interactive

    def _note_background(self, interactive: int, background: int) -> None:
        self._protected = {each for each in self._protected if not each.is_finished()}
        if not interactive or not (background or any(map(is_background, self._waiting))):
            self._background_credit = 0.0
        else:
            earned = (interactive + background) * BACKGROUND_SHARE - background
            bound = self._longest_lead
            self._background_credit = min(max(self._background_credit + earned, -bound), bound)

    def _is_backgrounds_turn(self) -> bool:
        return self._background_credit >= _CREDIT_FOR_A_TURN

    def _next_lane(self) -> int:
        turn = self._is_backgrounds_turn()
        return min(
            self._waiting,
            key=lambda lane: (
                is_background(lane) != turn,
                self._used[lane] + self._promised[lane] / _weight(lane),
            ),
        )
