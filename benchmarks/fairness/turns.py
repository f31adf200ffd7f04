"""How a server divides its time between callers. Each part yields titles and a side's cells."""

import asyncio
import contextlib
import itertools
import statistics
import subprocess
import time

from benchmarks.fairness.caller import JOB_CONCURRENCY, ROW_TOKENS, Caller, chat
from benchmarks.fairness.cases import CHAT, JOB
from benchmarks.fairness.sender import Sender, job_line
from benchmarks.fairness.sides import LARGE_CALLER, SMALL_CALLER

_CHATS = 11
_JOB_START_SECONDS = 4
_CHAT_SECONDS = 12  # for all the chats during a job
_SHARE_WARM_UP_SECONDS, _SHARE_SECONDS = 2, 8
_questions = (f"Question {number}: why is the sky blue?" for number in itertools.count())


def first_token(side, model, options):
    asyncio.run(_first_tokens(side, chats=2))
    idle, _ = asyncio.run(_first_tokens(side))
    with Sender(JOB, side) as job:
        job.send()
        time.sleep(_JOB_START_SECONDS)
        busy, is_cut = asyncio.run(_first_tokens(side, limit=_CHAT_SECONDS))
        if job.popen.poll() is not None:
            raise job.failure("ended before the chats")
    yield "On an idle server", f"{idle * 1000:,.0f} ms"
    yield "During a job", f"{'over ' * is_cut}**{busy / idle:,.1f}**, {busy * 1000:,.0f} ms"


async def _first_tokens(side, chats=_CHATS, limit=None):
    """The median wait, and whether the time ran out before any first token."""
    waits = []
    async with Caller(side.url, SMALL_CALLER) as caller:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit):
                while len(waits) < chats:
                    began, times = time.perf_counter(), []
                    body = chat(next(_questions), max_tokens=2, temperature=0, stream=True)
                    async for event in caller.pieces(CHAT, body):
                        if event["choices"][0]["delta"].get("content"):
                            times.append(time.perf_counter())
                    waits.append(times[0] - began)
                    await asyncio.sleep(0.1)
    return (statistics.median(waits), False) if waits else (limit, True)


def job_speed(side, rows):
    """Tokens a second, from the command's start to its end."""

    async def over_http():
        async with Caller(side.url, LARGE_CALLER) as caller:
            await caller.keep_open(JOB_CONCURRENCY, rows)

    began = time.perf_counter()
    if side.grpc:
        with job_line(side.grpc, rows) as line:
            subprocess.run(line, check=True, capture_output=True)
    else:
        asyncio.run(over_http())
    return rows * ROW_TOKENS / (time.perf_counter() - began)


def share(side, model, options):
    small, large = asyncio.run(_tokens_of_two(side))
    yield "Of the tokens", f"**{small / (small + large):.0%}** of {small + large:,}"


async def _tokens_of_two(side):
    async with (
        Caller(side.url, SMALL_CALLER) as small,
        Caller(side.url, LARGE_CALLER) as large,
        asyncio.TaskGroup() as tasks,
    ):
        loads = [tasks.create_task(large.keep_open(500)), tasks.create_task(small.keep_open(8))]
        await asyncio.sleep(_SHARE_WARM_UP_SECONDS)
        small.tokens = large.tokens = 0
        await asyncio.sleep(_SHARE_SECONDS)
        for load in loads:
            load.cancel()
        return small.tokens, large.tokens
