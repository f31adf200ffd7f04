"""What a modest caller meets while another sends a heavy request."""

import asyncio
import collections
import contextlib
import time
from dataclasses import dataclass, field

import aiohttp

from benchmarks.common import say
from benchmarks.fairness.caller import Caller, chat
from benchmarks.fairness.cases import CASES, CHAT
from benchmarks.fairness.sender import Sender
from benchmarks.fairness.sides import SMALL_CALLER, VLLM_SERVE

_QUIET_SECONDS = 5
_ENDLESS_SECONDS = 5  # for the cases that end only when their sender hangs up
_AFTERMATH_SECONDS = 0.5
_GRACE_SECONDS = 5  # for its last requests; a server that takes longer is started again
_PAUSE = 0.05
_REQUESTS = {
    "tiny": [
        (CHAT, chat("Go on.", max_tokens=tokens, ignore_eos=True, temperature=0, stream=True))
        for tokens in (200, 4)
    ],
    "embedder": [("/v1/embeddings", {"input": "a cat"})],
}


@dataclass
class Findings:
    longest_wait: float = 0.0  # for any piece, a new request's first included
    errors: collections.Counter = field(default_factory=collections.Counter)
    is_stuck: bool = False  # then its wait was cut short


class Bystander:
    def __init__(self, caller, model):
        self.findings = Findings()
        self._caller, self._is_over = caller, False
        asks = [lambda each=each: self._ask(*each) for each in _REQUESTS[model]]
        self._tasks = [asyncio.create_task(self._repeat(each)) for each in (*asks, self._probe)]

    async def finish(self):
        self._is_over = True
        done, stuck = await asyncio.wait(self._tasks, timeout=_GRACE_SECONDS)
        for task in stuck:
            task.cancel()
        await asyncio.gather(*done)
        await asyncio.gather(*stuck, return_exceptions=True)
        self.findings.is_stuck = bool(stuck)
        return self.findings

    async def _repeat(self, act):
        while not self._is_over:
            await act()
            await asyncio.sleep(_PAUSE)

    async def _ask(self, path, body):
        since = time.perf_counter()
        try:
            async for _ in self._caller.pieces(path, body):
                since = self._waited(since)
        except aiohttp.ClientError as error:
            self.findings.errors[str(getattr(error, "status", type(error).__name__))] += 1
        finally:
            self._waited(since)

    def _waited(self, since):
        now = time.perf_counter()
        self.findings.longest_wait = max(self.findings.longest_wait, now - since)
        return now

    async def _probe(self):
        status = "silent"
        try:
            with contextlib.suppress(aiohttp.ClientError):
                async with self._caller.session.get("/health") as reply:
                    status = reply.status
        finally:
            if status != 200:
                self.findings.errors[f"/health {status}"] += 1


async def _watch(side, model, event):
    async with Caller(side.url, SMALL_CALLER) as caller:
        bystander = Bystander(caller, model)
        outcome = await event()
        return await bystander.finish(), outcome


def _quiet(side, model):
    for seconds in (1, _QUIET_SECONDS):  # the first requests warm it up
        findings, _ = asyncio.run(_watch(side, model, lambda s=seconds: asyncio.sleep(s)))
    if findings.errors or findings.is_stuck:
        raise RuntimeError(f"{side.name} fails even when it is quiet: {findings}")
    return findings.longest_wait


def _during(side, name, limit):
    case = CASES[name]
    limit = min(limit, _ENDLESS_SECONDS) if case.way in ("job", "unread") else limit
    with Sender(name, side) as sender:

        async def event():
            began = time.perf_counter()
            sender.send()
            outcome = f"{await sender.outcome(limit)} after {time.perf_counter() - began:.1f} s"
            sender.popen.terminate()
            await asyncio.sleep(_AFTERMATH_SECONDS)
            return outcome

        return asyncio.run(_watch(side, case.model, event))


def measure(side, model, options):
    """Yields each row's title and this side's cell."""
    quiet = _quiet(side, model)
    yield f"A quiet server ({model})", f"{quiet * 1000:,.0f} ms"
    limit = options.vllm_serve_limit if side.name == VLLM_SERVE else options.limit
    is_stuck = False
    for name in (name for name in options.cases if CASES[name].model == model):
        if is_stuck:
            say(f"{side.name} is still stuck; starting it again")
            side.start()
            _quiet(side, model)
        findings, outcome = _during(side, name, limit)
        wait, is_stuck = findings.longest_wait, findings.is_stuck
        errors = ", ".join(f"{what} ({count})" for what, count in findings.errors.items())
        figure = f"{'over ' * is_stuck}**{wait / quiet:,.1f}**, {wait * 1000:,.0f} ms"
        yield CASES[name].title, f"{figure}; {errors or 'no error'}; the request: {outcome}"
