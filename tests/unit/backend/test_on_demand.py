"""Models that sleep, and share one budget of memory."""

import asyncio
import random

import pytest

from tests.support import scripted_engine
from tests.support.scripted_engine import answer
from tests.support.weights import hollow_weights
from tests.unit.backend.harness import ENDLESS
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.interface import PROCESS_DIED, engine_stopped

TOKEN = "sixteen characters or more"
ABORT = {"op": "abort", "tokens": [TOKEN]}


@pytest.fixture
def budget(monkeypatch):
    monkeypatch.setenv("TRITON_VLLM_ON_DEMAND", "true")
    monkeypatch.setenv("TRITON_VLLM_MAX_MEMORY", "4.88")  # 4 beside vLLM's shared code


@pytest.fixture
def engines(monkeypatch):
    """The GiB of each engine that is loading or loaded, and the most that there have been."""

    class Engines(dict):
        peak = loads = most_loading = 0

    held, loading, Scripted = Engines(), set(), scripted_engine.ScriptedEngine
    load = Scripted.load

    async def counted_load(engine, allotment):
        held[engine] = engine._settings.engine_args.get("gib", 0)
        loading.add(engine)
        held.peak, held.loads = max(held.peak, sum(held.values())), held.loads + 1
        held.most_loading = max(held.most_loading, len(loading))
        try:
            return await load(engine, allotment)
        finally:
            loading.remove(engine)

    async def shut_down(engine):
        held.pop(engine, None)

    monkeypatch.setattr(Scripted, "load", counted_load)
    monkeypatch.setattr(Scripted, "shut_down", shut_down)
    return held


async def states(*backends):
    return [(await each.status()).state for each in backends]


async def test_only_a_good_request_wakes_a_model_and_disuse_puts_it_to_sleep(
    load, engines, tmp_path
):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").write_bytes(hollow_weights())
    backend = await load(adapters={"mine": tmp_path}, idle_timeout=0.2, gib=1)
    status = await backend.status()
    assert (status.state, status.healthy, status.adapters) == ("sleeping", True, ("mine",))
    for sampling in ({"n": 0}, {"lora_name": "other"}):
        assert (await backend.send(text_input="Hi", sampling_parameters=sampling)).error
    assert engines.loads == 0

    slow = {"text_input": "!delay=0.02", "stream": True}  # longer than the timeout
    reply = await backend.send(**slow, sampling_parameters={"lora_name": "mine"}).started()
    await backend.until_status(lambda now: (now.state, now.memory_bytes) == ("serving", 1 << 30))
    assert (await reply).text == answer("!delay=0.02", lora="mine")
    status = await backend.until_status(
        lambda now: now.state == "sleeping" and not now.memory_bytes
    )
    assert not engines and (engines.loads, status.engine_restarts) == (1, 0)


async def test_a_request_that_waits_for_a_wake_can_be_aborted(load):
    backend = await load(on_demand=True)
    (backend.folder / "hang_build").touch()
    waiting = backend.send(**ENDLESS, abort_token=TOKEN)
    await backend.until_status(lambda now: now.state == "waking")
    await backend.send(control=ABORT)
    assert (await waiting).error.startswith("CANCELLED")


async def test_after_a_death_the_next_request_waits_as_for_any_wake(load):
    backend = await load(on_demand=True, load_seconds=0.05)
    assert "the engine stopped" in (await backend.send(text_input="!die")).error
    assert (await backend.send(text_input="Hi", stream=True)).text == answer("Hi")


async def test_a_model_that_cannot_wake_tells_those_who_wait(load):
    backend = await load(on_demand=True)
    (blocker := backend.folder / "refuse_build").touch()
    assert "refuses to build" in (await backend.send(text_input="Hi")).error
    blocker.unlink()
    await backend.until_status(lambda now: now.healthy)
    assert (await backend.send(text_input="Hi")).error is None


async def test_the_least_recently_used_idle_model_makes_room(load, budget):
    pinned = await load("pinned", on_demand=False, gib=1)
    first, second, third = [await load(name, gib=1.5) for name in "abc"]
    for backend in (first, second, first, third):
        assert (await backend.send(text_input="Hi")).error is None
        await asyncio.sleep(0.1)
    assert await states(pinned, first, second, third) == ["serving"] * 2 + ["sleeping", "serving"]


async def test_a_busy_model_finishes_its_requests_and_its_new_ones_wait(load, budget, engines):
    busy, other = [await load(name, gib=3) for name in "ab"]
    running = await busy.send(**ENDLESS, abort_token=TOKEN).started()
    waiting = other.send(text_input="Hi")
    await busy.until_status(lambda now: now.state != "serving")
    later = busy.send(text_input="Hi")
    await asyncio.sleep(0.1)
    assert not (running.finals or waiting.finals or later.finals)
    await busy.send(control=ABORT)
    assert (await waiting).error is None and (await later).error is None
    assert engines.peak == 3


async def test_a_model_whose_engine_fails_as_it_wakes_keeps_its_place(load, budget, monkeypatch):
    busy, *line = [await load(f"m{gib}", gib=gib) for gib in (3, 3.1, 3.2, 3.3)]
    await busy.send(**ENDLESS, abort_token=TOKEN).started()
    loads, real_load = [], scripted_engine.ScriptedEngine.load

    async def fail_first(engine, allotment):
        loads.append(engine._settings.engine_args["gib"])
        if len(loads) == 1:
            raise engine_stopped(PROCESS_DIED)
        return await real_load(engine, allotment)

    monkeypatch.setattr(scripted_engine.ScriptedEngine, "load", fail_first)
    replies = []
    for backend in line:
        replies.append(backend.send(text_input="Hi"))
        await backend.until_status(lambda now: now.state == "waking")
    await busy.send(control=ABORT)
    assert [(await reply).error for reply in replies] == [None] * 3
    assert (loads[0], loads[-1]) == (3.1, 3.3)


async def test_a_model_that_can_never_fit_is_refused_with_both_sizes(load, budget):
    with pytest.raises(SettingsError, match=r"needs 5\.00 GiB .* budget of 4\.88 GiB"):
        await load("huge", gib=5)
    large = await load("large", gib=3)
    await load("pinned", on_demand=False, gib=2)
    error = (await large.send(text_input="Hi")).error
    assert error.startswith("FAILED_PRECONDITION") and "3.00 GiB" in error and "2.00 GiB" in error


async def test_each_gpu_has_the_whole_budget_and_loads_one_engine_at_a_time(load, budget, engines):
    settings = {"gib": 1, "load_seconds": 0.05, "on_demand": False}
    await asyncio.gather(*(load(name, device="GPU 0", **settings) for name in "ab"))
    assert engines.most_loading == 1
    await load("c", device="GPU 1", **settings)
    assert engines.peak == 3


async def test_under_constant_demand_all_are_served_within_the_budget(load, budget, engines):
    choose = random.Random(0)
    sizes = [choose.choice([1, 1.5, 2, 3.5]) for _ in range(5)]
    backends = [await load(f"m{n}", gib=gib, load_seconds=0.01) for n, gib in enumerate(sizes)]
    answered = [0] * len(backends)

    async def call(number):
        while min(answered) < 2:  # nobody lets up until the last has had its share
            prompt = f"{number} !delay={choose.choice([0, 0.0002])}"
            assert (await backends[number].send(text_input=prompt, stream=True)).text == answer(
                prompt
            )
            answered[number] += 1

    await asyncio.gather(*map(call, range(len(backends))))
    assert engines.peak <= 4


async def test_a_failed_wake_shows_until_a_load_succeeds(load):
    backend = await load(on_demand=True)
    (backend.folder / "refuse_build").touch()
    assert "the script refuses to build" in (await backend.send(text_input="Hi")).error
    for _ in range(30):
        status = await backend.status()
        assert (status.state, status.healthy) == ("failed", False)
        assert "the script refuses to build" in status.detail
        await asyncio.sleep(0.01)
    (backend.folder / "refuse_build").unlink()
    assert (await backend.until_status(lambda now: now.healthy)).detail == ""
