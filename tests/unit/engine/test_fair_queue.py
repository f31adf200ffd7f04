"""Turns among callers, on a model of vLLM's scheduler: slots, and a token a step for each."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from triton_vllm_server.engine.scheduling import fair_queue
from triton_vllm_server.engine.scheduling.fair_queue import FairQueue, lane_of, ticket

STEP_SECONDS = 0.05
_order = itertools.count()


@dataclass(eq=False)
class Sequence:
    caller: str
    priority: int
    length: int
    arrival_time: float
    num_tokens: int = 10
    num_computed_tokens: int = 0
    made: int = 0
    first_step: int | None = None
    order: int = field(default_factory=_order.__next__)

    def __lt__(self, other):
        return (self.priority, self.order) < (other.priority, other.order)

    def is_finished(self):
        return self.made == self.length


class Engine:
    def __init__(self, slots=8):
        self.queue, self.slots, self.running = FairQueue(8192), slots, []
        self.steps, self.made, self.open, self.preemptions = 0, Counter(), Counter(), 0

    def add(self, caller, length=100, priority=0, background=False, weight=1):
        place = ticket(caller, priority, background=background, weight=weight)
        self.queue.add_request(sequence := Sequence(caller, place, length, self.now))
        self.open[caller] += 1
        return sequence

    def keep_open(self, caller, count, **request):
        while self.open[caller] < count:
            self.add(caller, **request)

    @property
    def now(self):
        return self.steps * STEP_SECONDS

    def step(self):
        queue, running, preempted = self.queue, self.running, []
        shortfall = max(queue.interactive_count(), 1) - (self.slots - len(running))
        if queue and shortfall > 0:
            preempted = queue.must_yield(running, lambda _: True, shortfall, self.now)
        for each in preempted:
            running.remove(each)
            each.num_computed_tokens = 0
        while queue and len(running) < self.slots:
            assert (head := queue.peek_request()) is queue.pop_request()  # noqa: RUF018
            running.append(head)
        queue.prepend_requests(preempted)
        self.preemptions += len(preempted)
        tokens = Counter()
        for each in running:
            tokens[lane_of(each)] += each.num_tokens - each.num_computed_tokens - 1
            each.num_computed_tokens, each.num_tokens = each.num_tokens, each.num_tokens + 1
            each.first_step = self.steps if each.first_step is None else each.first_step
            each.made += 1
            self.made[each.caller] += 1
            self.open[each.caller] -= each.is_finished()
        queue.charge(tokens, running)
        self.running = [each for each in running if not each.is_finished()]
        self.steps += 1

    def run(self, steps, *loads):
        for _ in range(steps):
            for caller, count, request in loads:
                self.keep_open(caller, count, **request)
            self.step()

    def share(self, caller):
        return self.made[caller] / self.made.total()


@pytest.mark.parametrize("seed", range(3))
def test_callers_get_equal_tokens_whatever_their_numbers_lengths_and_priorities(seed):
    engine, choose = Engine(), random.Random(seed)
    flood = ("flood", 500, {"length": choose.randint(20, 300), "priority": -(2**31) + 1})
    engine.run(500, flood)  # what it used alone is not held against it for ever
    engine.made.clear()
    engine.run(2000, flood, ("few", 8, {"length": choose.randint(20, 300), "priority": 2**31 - 1}))
    assert 0.4 < engine.share("few") < 0.6


def test_a_callers_priority_orders_its_own_requests():
    engine = Engine(slots=1)
    sequences = [engine.add("one", 2, priority) for priority in (5, -5, 0, -5)]
    engine.run(8)
    assert [each.first_step for each in sequences] == [6, 0, 4, 2]


def test_background_work_takes_what_is_idle_and_yields_at_once():
    engine, job = Engine(), ("job", 100, {"background": True})
    engine.run(30, job)
    assert len(engine.running) == 8
    chats = [engine.add(f"person {number}") for number in range(3)]
    engine.run(1, job)
    assert [each.first_step for each in chats] == [30] * 3 and engine.preemptions == 3


@pytest.mark.parametrize("slots", [1, 8, 64])
def test_background_work_finishes_under_constant_interactive_load(slots):
    engine = Engine(slots)
    engine.run(1500, ("people", 100, {"length": 50}), ("job", 20, {"background": True}))
    assert 0.04 < engine.share("job") < 0.15
    unfinished = (each for each in (*engine.running, *engine.queue) if each.caller == "job")
    assert sum(each.made for each in unfinished) <= engine.made["job"] / 2


def test_endless_requests_do_not_keep_another_caller_out():
    engine = Engine()
    engine.run(50, ("hog", 8, {"length": 10**6}))
    other = engine.add("other")
    engine.run(100)
    assert (other.first_step - 50) * STEP_SECONDS <= fair_queue.PATIENCE + STEP_SECONDS
    assert engine.preemptions == 1


def test_a_crowd_of_new_callers_starves_no_old_one_and_is_forgotten():
    engine = Engine()
    engine.run(300, ("old", 8, {}))
    engine.made.clear()
    for number in range(3000):
        if len(engine.queue) < 20:
            engine.add(f"connection {number}", 20)
        engine.run(1, ("old", 8, {}))
    assert engine.share("old") > 0.03 and len(engine.queue._used) < 60


def test_removed_requests_leave_the_queue():
    engine = Engine()
    first, second, third = engine.add("a"), engine.add("a"), engine.add("b")
    engine.queue.remove_requests([first, third])
    assert (list(engine.queue), len(engine.queue)) == ([second], 1)
    assert engine.queue.pop_request() is second and not engine.queue


@pytest.mark.parametrize("weight", [1, 3, 7])
def test_busy_callers_get_tokens_by_their_weights(weight):
    engine = Engine()
    for _ in range(3000):
        engine.keep_open("heavy", 20, weight=weight)
        engine.keep_open("light", 20)
        engine.step()
    assert engine.made["heavy"] / engine.made["light"] == pytest.approx(weight, rel=0.1)


def test_no_two_callers_share_a_lane():
    assert len({ticket(f"caller {n}", 0, background=False) for n in range(20_000)}) == 20_000


def test_a_thousand_callers_get_equal_shares_beside_a_flood():
    engine = Engine(slots=256)
    people = [(f"person {number}", 1, {"length": 20}) for number in range(1000)]
    engine.run(400, ("flood", 1000, {"length": 20}), *people)
    made = sorted(engine.made.values())
    assert len(made) == 1001 and made[0] >= 60 and engine.made["flood"] <= 3 * made[500]
