"""Heavy work and long lists let other callers' work in between, judged by the order of events."""

import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from triton_vllm_protocol.errors import RequestCancelledError
from triton_vllm_server.engine.offload import work
from triton_vllm_server.engine.offload.turns import STEPS_A_ROUND, LoopTurns, ThreadTurns

PATIENCE = 60


def start(caller, function, *, heavy=False):
    async def run():
        with work.working_for(caller, work.HEAVY_BYTES + heavy):
            return await function()

    return asyncio.create_task(run())


async def test_a_flood_of_tasks_keeps_its_order_and_lets_a_late_caller_pass():
    turns, passed = LoopTurns(), []

    async def take(caller, number):
        await turns.take(caller)
        passed.append(number)

    flood = [asyncio.create_task(take("flood", number)) for number in range(500)]
    await asyncio.sleep(0)
    for task in flood[100:200]:
        task.cancel()
    await asyncio.gather(take("other", "late"), *flood, return_exceptions=True)
    assert passed.index("late") <= 3 * STEPS_A_ROUND
    passed.remove("late")
    assert passed == [*range(100), *range(200, 500)]


def test_a_flood_of_calls_lets_a_late_caller_pass_and_cancelled_ones_never_run():
    gate, ran = threading.Event(), []
    with ThreadPoolExecutor(1) as pool:
        turns = ThreadTurns(pool.submit, at_once=2)
        turns.submit("flood", gate.wait)
        flood = [turns.submit("flood", lambda each=each: ran.append(each)) for each in range(100)]
        failing = turns.submit("other", lambda: ran.append("late") or 1 / 0)
        flood[50].cancel()
        gate.set()
        flood[-1].result(PATIENCE)
    assert ran == [0, "late", *range(1, 50), *range(51, 100)]
    assert isinstance(failing.exception(), ZeroDivisionError)


async def test_heavy_work_holds_neither_a_shared_executor_nor_another_callers_heavy_work():
    gate = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        threads = work.RenderThreads(pool.submit, 1, only=False)

        def block():
            return threads.run(gate.wait, PATIENCE)

        stuck = [start("a", block, heavy=True) for _ in range(8)]
        await start("a", lambda: threads.run(int))
        await start("b", lambda: threads.run(int), heavy=True)
        gate.set()
        assert all(await asyncio.gather(*stuck))


async def test_a_heavy_coroutine_that_never_pauses_leaves_the_engines_loop_running():
    blocked, gate = threading.Event(), threading.Event()
    before = sys.getswitchinterval(), work.USUAL_THRESHOLDS

    async def build():
        blocked.set()
        return gate.wait(PATIENCE)

    building = start("a", lambda: work.with_own_loop(build), heavy=True)
    await asyncio.to_thread(blocked.wait, PATIENCE)
    gate.set()
    assert await building
    assert (sys.getswitchinterval(), gc.get_threshold()) == before


async def test_a_hang_up_stops_a_long_function():
    begun, stopped = threading.Event(), threading.Event()

    async def long():
        begun.set()
        try:
            while True:
                work.stop_if_unwanted()
        except RequestCancelledError:
            stopped.set()

    task = start("a", lambda: work.with_own_loop(long), heavy=True)
    await asyncio.to_thread(begun.wait, PATIENCE)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and await asyncio.to_thread(stopped.wait, PATIENCE)
