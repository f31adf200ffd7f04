"""The planner's promises, for any models on any card."""

import random

import pytest

from triton_vllm_server.config.planner import CUDA_CONTEXT, Demand, Room, allot

GIB = 1 << 30


def demand(total, weights, *, on_demand=False, budget=None, one=0.5, devices=("GPU 0",), **given):
    room = Room(devices, total * GIB, budget and budget * GIB, 1, on_demand, given.get("share"))
    sizes = {
        "weights": weights,
        "work": 1,
        "one_context": one,
        "all_contexts": given.get("all", 999),
    }
    return Demand(room=room, **{name: int(size * GIB) for name, size in sizes.items()})


def plans(*demands):
    return [allot(each, demands[:at] + demands[at + 1 :]) for at, each in enumerate(demands)]


@pytest.mark.parametrize("on_demand", [False, True])
def test_a_lone_model_gets_what_vllm_serve_takes(on_demand):
    elsewhere = demand(80, 60, devices=("GPU 1",))
    plan, _ = plans(demand(80, 15, one=16, on_demand=on_demand), elsewhere)
    assert plan.is_measured and plan.size - CUDA_CONTEXT == int(0.92 * 80 * GIB)


def test_a_budget_of_the_whole_card_leaves_room_for_contexts_and_triton():
    models = [demand(24, weights, on_demand=True, budget=24) for weights in (10, 10)]
    first, second = plans(*models)
    assert first.size + second.size > first.room  # so one must sleep


def test_a_share_that_is_set_is_kept_and_the_others_get_the_rest():
    pinned, other = plans(demand(80, 15, share=0.5), demand(80, 15))
    assert pinned.size == 40 * GIB + CUDA_CONTEXT and pinned.is_measured
    assert other.size == int(0.92 * 80 * GIB) - 40 * GIB and not other.is_measured


@pytest.mark.parametrize("seed", range(200))
def test_what_can_fit_is_given_sizes_that_fit_and_little_is_left_idle(seed):
    draw, total = random.Random(seed), random.Random(seed).choice([24, 80, 141])
    models = [
        demand(
            total,
            draw.uniform(0.1, total / 3),
            on_demand=draw.random() < 0.5,
            all=draw.choice([1, 999]),
        )
        for _ in range(draw.randint(2, 6))
    ]
    least = [CUDA_CONTEXT + each.weights + each.work + each.one_context for each in models]

    def peak(sizes):
        sleepers = [size for size, each in zip(sizes, models, strict=True) if each.room.on_demand]
        return sum(sizes) - sum(sleepers) + max(sleepers, default=0)

    found, usable = plans(*models), int(0.92 * total * GIB) + CUDA_CONTEXT
    sizes = [each.size for each in found]
    assert all(plan.cache >= each.one_context for plan, each in zip(found, models, strict=True))
    assert peak(sizes) <= max(usable, peak(least))
    if sum(least) <= usable:
        wants_more = any(each.all_contexts > usable for each in models)
        assert usable * 0.99 * wants_more <= sum(sizes) <= usable + len(models)
