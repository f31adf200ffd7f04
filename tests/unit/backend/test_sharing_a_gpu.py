"""Engines come and go on one card, which stands in for the driver: it fails what would fail."""

import asyncio

import pytest

from tests.support import scripted_engine
from tests.support.models import scripted
from tests.support.scripted_engine import answer
from tests.unit.backend.harness import Backend, until

GPU = {"device": "GPU 0"}


@pytest.fixture
def card(monkeypatch):
    class Card(dict):
        loads = 0

    held, Scripted = Card(), scripted_engine.ScriptedEngine
    load = Scripted.load

    async def checked_load(engine, allotment):
        assert sum(held.values()) + allotment.size <= 80 << 30, "out of memory"
        held[engine], held.loads, before = allotment.size, held.loads + 1, {*held}
        facts = await load(engine, allotment)
        assert not allotment.is_measured or before <= {*held}, "memory was freed as it measured"
        return facts

    async def shut_down(engine):
        held.pop(engine, None)

    monkeypatch.setattr(Scripted, "load", checked_load)
    monkeypatch.setattr(Scripted, "shut_down", shut_down)
    return held


async def test_models_that_start_together_load_once(load, card, repository):
    for name, gib in {"chat": 40, "small": 1}.items():
        scripted(gib=gib, **GPU).write(repository / name)

    async def late():
        await asyncio.sleep(0.1)
        await load("small")

    await asyncio.gather(load("chat"), late())
    assert card.loads == 2 and max(card.values()) > 70 << 30


async def test_a_folder_added_beside_a_lone_model_loads(load, card):
    lone = await load("lone", gib=15, **GPU)
    assert sum(card.values()) > 73 << 30
    running = lone.send(text_input="!delay=0.02", stream=True)
    added = await load("added", gib=15, **GPU)
    assert (await running).text == answer("!delay=0.02")
    for each in (lone, added):
        assert (await each.send(text_input="Hi", stream=True)).text == answer("Hi")
    assert len(card) == 2 and min(card.values()) > 36 << 30


async def test_a_model_that_triton_reloads_takes_its_predecessors_place(load, card, repository):
    scripted(gib=60, **GPU).write(repository / "model")
    await (old := Backend(repository / "model" / "1")).instance.start()
    waiting = (await load("model")).send(text_input="Hi", stream=True)
    assert (await old.send(text_input="Hi", stream=True)).text == answer("Hi")
    await old.instance.stop()
    assert (await waiting).text == answer("Hi") and sum(card.values()) > 73 << 30


async def test_no_model_sleeps_while_another_measures(load, card):
    sleeper = await load("sleeper", gib=1, idle_timeout=0.3, gpu_memory_utilization=0.2, **GPU)
    await sleeper.send(text_input="Hi")
    await load("slow", gib=1, load_seconds=0.8, gpu_memory_utilization=0.5, **GPU)
    await until(lambda: len(card) == 1)
