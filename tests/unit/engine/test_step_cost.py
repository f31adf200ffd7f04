"""What is learnt of steps' times, and how large a shared step becomes."""

import random

import pytest

from triton_vllm_server.engine.scheduling.step_cost import POOLING_GOAL_SECONDS, StepCost


@pytest.mark.parametrize("overhead", [2, 20, 100])
def test_the_cost_of_a_step_is_learnt_through_delays_and_follows_a_change(overhead):
    cost, draw = StepCost(), random.Random(0)
    for real in (50, overhead):
        for _ in range(3000):
            rows, delay = draw.choice([1, 1, 1, 9, 200]), draw.choice([1, 1, 3])
            cost.learn(rows, (rows + real) * 1e-4 * delay)
        assert cost.overhead == pytest.approx(real, rel=0.25)


@pytest.mark.parametrize(
    ("fixed", "row", "seconds"),
    [(0.001, 3e-4, 0.1), (0.01, 25e-6, 0.21), (0.04, 3e-4, 0.5), (0.4, 0.02, 0.8)],
    ids=["at the goal", "a twentieth wasted", "at the longest", "twice a step of one row"],
)
def test_a_shared_step_is_sized_by_its_time(fixed, row, seconds):
    cost = StepCost(256)
    for step in range(60):
        cost.learn(1, fixed + row)
        taken = fixed + row * (rows := cost.shared_rows) + 30 * (step == 40)  # a kernel compiles
        cost.learn(rows, taken), cost.learn_of_reading(rows, taken)
    assert fixed + row * cost.shared_rows == pytest.approx(seconds, rel=0.1)


def test_a_pooling_step_is_shorter():
    cost = StepCost(256, POOLING_GOAL_SECONDS)
    for _ in range(30):
        cost.learn_of_reading(cost.shared_rows, 3e-5 * cost.shared_rows)
    assert 3e-5 * cost.shared_rows == pytest.approx(0.02, rel=0.1)
