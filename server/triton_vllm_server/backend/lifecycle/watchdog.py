"""Tells an engine that is slow from one that is dead or stuck.

Time is counted in ticks and not by the clock: a stub that was itself paused has seen no stall.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any, Final, TypeVar

from triton_vllm_protocol.errors import Reason
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.interface import WatchedEngine

TICK = 0.1
_TICKS_A_LOOK: Final = 4
_LOAD_LOOK_SECONDS: Final = 5

_T = TypeVar("_T")


class EngineFailure(Exception):
    def __init__(self, cause: str, reason: Reason = Reason.ENGINE_STOPPED) -> None:
        super().__init__(cause)
        self.reason = reason


async def watched(
    engine: WatchedEngine, work: Coroutine[Any, Any, _T], watch: Coroutine[Any, Any, EngineFailure]
) -> _T:
    """The work's result, unless the engine dies or `watch` finds a fault first."""
    working = asyncio.create_task(work)
    watches = [asyncio.create_task(each) for each in (_until_dead(engine), watch)]
    try:
        await asyncio.wait([working, *watches], return_when=asyncio.FIRST_COMPLETED)
        for each in watches:
            if each.done() and not working.done():
                raise each.result()
        return working.result()
    finally:
        for task in (working, *watches):
            task.cancel()


async def until_load_hangs(engine: WatchedEngine, settings: Settings) -> EngineFailure:
    limit, effort, still = settings.load_timeout, None, 0.0
    while not limit or still < limit:
        await asyncio.sleep(pause := min(limit / 4 or _LOAD_LOOK_SECONDS, _LOAD_LOOK_SECONDS))
        before, effort = effort, await engine.effort()
        still = still + pause if effort == before else 0.0
    return EngineFailure(f"loading made no progress for {limit:g} s (load_timeout)")


async def until_stalled(engine: WatchedEngine, settings: Settings) -> EngineFailure:
    """Progress is a step or, with no work waiting, an answered ping.

    A GPU compiles each kernel at its first use, in the midst of a step. That counts too, for as
    long as a load may take.
    """
    pause = _TICKS_A_LOOK * TICK
    steps, effort = engine.steps, None
    stalled = compiling = 0.0
    ping: asyncio.Task[bool] | None = None
    try:
        while stalled < settings.stall_timeout:
            await asyncio.sleep(pause)
            stalled += pause
            is_idle = ping is not None and ping.done() and not ping.exception() and ping.result()
            ping = None if ping and ping.done() else ping
            if engine.steps != steps or is_idle:
                steps, effort, stalled, compiling = engine.steps, None, 0.0, 0.0
                continue
            ping = ping or asyncio.create_task(engine.ping())
            if stalled >= settings.stall_timeout / 2:
                before, effort = effort, await engine.effort()
                if before not in (None, effort) and compiling < (settings.load_timeout or 1e9):
                    stalled, compiling = 0.0, compiling + stalled
    finally:
        if ping:
            ping.cancel()
    cause = f"it made no progress for {settings.stall_timeout:g} s (stall_timeout)"
    return EngineFailure(cause, Reason.ENGINE_STALLED)


async def _until_dead(engine: WatchedEngine) -> EngineFailure:
    while not (cause := engine.cause_of_death()):
        await asyncio.sleep(TICK)
    return EngineFailure(cause)
