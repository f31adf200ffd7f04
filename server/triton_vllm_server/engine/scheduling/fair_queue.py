"""Callers take turns, by the tokens that each has used. This module needs no vLLM.

vLLM's own priorities are fixed as a request arrives, before anyone knows what it will use. So a
request's priority only carries its *lane*, a caller's work of one class, and its place there.
"""

import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final

_PLACE_BITS: Final = 32
_BACKGROUND: Final = 1 << 30
_WEIGHTS: Final = 1 << 7  # a lane's lowest bits

_NUMBERS: Final = itertools.count()
BACKGROUND_SHARE: Final = 0.1
"""Of the tokens, about what background work gets while interactive work would take them all."""
_CREDIT_FOR_A_TURN: Final = 64
_LANES_A_STEP: Final = 32
"""Of the work that goes over all lanes, about so much is done for each step."""
PATIENCE: Final = 0.1
"""Seconds until a caller takes a slot from one that has more. Most are freed sooner, at no cost."""


@functools.lru_cache(maxsize=1 << 16)
def _number_of(caller: int) -> int:
    """A hash of the 23 bits that there are could give two of a thousand callers one turn."""
    return next(_NUMBERS)


def ticket(caller: str, priority: int, *, background: bool, weight: int = 1) -> int:
    lane = _number_of(hash(caller)) * _WEIGHTS % _BACKGROUND + weight + background * _BACKGROUND
    return (lane << _PLACE_BITS) + priority + (1 << _PLACE_BITS - 1)


def lane_of(request: Any) -> int:
    return int(request.priority >> _PLACE_BITS)


def is_background(lane: int) -> bool:
    return lane >= _BACKGROUND


def _weight(lane: int) -> int:
    """A lane of weight 3 is charged a third of what it uses."""
    return lane % _WEIGHTS


def _slots(running: Iterable[Any]) -> Counter[int]:
    return Counter([each.priority >> _PLACE_BITS for each in running])


class FairQueue:
    """With the methods of vLLM's `RequestQueue`. Requests order themselves by priority and age."""

    def __init__(self, longest_lead: int) -> None:
        """No caller counts as further ahead than `longest_lead` tokens, so old use is forgiven."""
        self._longest_lead = longest_lead
        self._waiting: dict[int, list[Any]] = {}  # a heap for each lane
        # By class, a heap of what lanes have used. An entry may be out of date, or there twice.
        self._turns: list[list[tuple[float, int, int]]] = [[], []]
        self._arrivals = itertools.count()
        self._members: set[Any] = set()
        self._interactive = 0
        self._used: dict[int, float] = {}
        self._promised = Counter[int]()  # to the requests admitted in the step being planned
        self._clocks = [0.0, 0.0]  # by class: what a caller who had always been there has used
        self._background_credit = 0.0
        self._protected: set[Any] = set()  # background requests that were given a turn
        self._unsettled = [0, 0]  # tokens, by class
        self._steps_to_settling = self._steps_unsettled = 0
        self._has_sought_a_rival = False
        self.lanes: set[int] = set()
        """Those with work, and those whose work has ended since the last settling."""
        self.has_background = False

    def add_request(self, request: Any) -> None:
        lane = lane_of(request)
        if lane not in self._waiting:  # nobody saves up turns by staying away
            self._used[lane] = max(self._used.get(lane, 0.0), self._clocks[is_background(lane)])
            self._line_up(lane)
            self.lanes.add(lane)
            self.has_background |= is_background(lane)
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

    def charge(self, prompts: Counter[int], running: Sequence[Any]) -> None:
        """Count one step: by lane, its tokens beyond one for each request that runs.

        Those single tokens are counted for several steps at once, if there are many lanes.
        """
        promised, self._promised = self._promised, Counter()
        self._add(prompts)
        for lane in promised.keys() & self._waiting.keys():
            self._line_up(lane)
        self._steps_unsettled += 1
        if self._steps_unsettled > self._steps_to_settling:
            self._settle(_slots(running))

    def _add(self, tokens: Counter[int], times: int = 1) -> None:
        for lane, count in tokens.items():
            clock = self._clocks[is_background(lane)]
            used = self._used.get(lane, clock) + times * count / _weight(lane)
            self._used[lane] = min(used, clock + self._longest_lead)
            self._unsettled[is_background(lane)] += times * count

    def _settle(self, slots: Counter[int]) -> None:
        self._add(slots, self._steps_unsettled)
        self.lanes = active = slots.keys() | self._waiting.keys()
        self.has_background = is_background(max(active, default=0))
        for background, total in enumerate(self._unsettled):
            lanes = [lane for lane in active if is_background(lane) == background]
            turns = self._turns[background]
            if len(turns) > 2 * len(lanes) + _LANES_A_STEP:
                latest = {entry[2]: entry for entry in sorted(turns, reverse=True)}
                turns[:] = sorted(entry for lane, entry in latest.items() if lane in self._waiting)
            if total:
                least = self._used[first] if (first := self._first(turns)) is not None else 0
                share = total / (sum(map(_weight, lanes)) or 1)
                self._clocks[background] = max(self._clocks[background] + share, least)
        self._used = {
            lane: used
            for lane, used in self._used.items()
            if lane in active or used > self._clocks[is_background(lane)]
        }
        self._note_background(*self._unsettled)
        self._unsettled, self._steps_unsettled, self._has_sought_a_rival = [0, 0], 0, False
        self._steps_to_settling = (slots.total() + len(self._used)) // _LANES_A_STEP

    def must_yield(
        self, running: Sequence[Any], may_yield: Callable[[Any], bool], shortfall: int, now: float
    ) -> list[Any]:
        """The running requests to preempt, for up to `shortfall` of those that wait."""
        head = self.peek_request()
        lane = lane_of(head)

        def candidates(is_rival: Callable[[int], bool]) -> list[Any]:
            """Those that lose least come first."""
            kind = (each for each in running if is_rival(lane_of(each)))
            free = (each for each in kind if each not in self._protected and may_yield(each))
            return sorted(free, key=lambda each: each.num_computed_tokens)

        if self.has_background and not is_background(lane) and (jobs := candidates(is_background)):
            return jobs[:shortfall]
        if self._has_sought_a_rival or now - head.arrival_time < PATIENCE:
            return []
        slots, self._has_sought_a_rival = _slots(running), True

        def share(lane: int, change: int) -> float:
            return (slots[lane] + change) / _weight(lane)

        crowded = (each for each, count in slots.items() if count > 1)
        rivals = [each for each in crowded if is_background(each) == is_background(lane)]
        for rich in sorted(rivals, key=lambda each: -share(each, -1)):
            if share(rich, -1) < share(lane, +1):
                break
            if found := candidates(rich.__eq__):
                return found[: self._used.get(rich, 0) > self._used[lane]]
        return []

    def interactive_count(self) -> int:
        return self._interactive

    def _note_background(self, interactive: int, background: int) -> None:
        self._protected = {each for each in self._protected if not each.is_finished()}
        if not interactive or not (background or self._first(self._turns[True]) is not None):
            self._background_credit = 0.0
        else:
            earned = (interactive + background) * BACKGROUND_SHARE - background
            bound = self._longest_lead
            self._background_credit = min(max(self._background_credit + earned, -bound), bound)

    def _is_backgrounds_turn(self) -> bool:
        return self._background_credit >= _CREDIT_FOR_A_TURN

    def _next_lane(self) -> int:
        turn = self._is_backgrounds_turn()
        lanes = map(self._first, (self._turns[turn], self._turns[not turn]))
        return next(lane for lane in lanes if lane is not None)

    def _use_of(self, lane: int) -> float:
        return self._used[lane] + self._promised.get(lane, 0) / _weight(lane)

    def _line_up(self, lane: int) -> None:
        entry = (self._use_of(lane), next(self._arrivals), lane)
        heapq.heappush(self._turns[is_background(lane)], entry)

    def _first(self, turns: list[tuple[float, int, int]]) -> int | None:
        """The waiting lane that has used least."""
        while turns:
            used, arrival, lane = turns[0]
            if lane not in self._waiting:
                heapq.heappop(turns)
            elif used != (now := self._use_of(lane)):
                heapq.heapreplace(turns, (now, arrival, lane))
            else:
                return lane
        return None
