"""The traffic, the kills and the measuring, side by side."""

import asyncio
import json
import random
import signal
import time
from collections import Counter

import httpx

from benchmarks.common import say
from benchmarks.many_models.models import MAX_TOKENS
from tests.support.processes import pss, role, send_signal, tree
from triton_vllm_client import Client, TritonVLLMError

VICTIMS = ("engine", "front end", "warm parent")
_GREEDY = {"temperature": 0, "max_tokens": MAX_TOKENS}
_LONGEST_WAIT = 600
_MOST_IN_A_ROW = 8  # of one caller's requests to one model


class Run:
    def __init__(self, server, gateway, cases, options):
        self._server, self._gateway, self._cases, self._options = server, gateway, cases, options
        self.answered = Counter()  # by route
        self.failures = Counter()
        self.kills = Counter()
        self.slowest = 0.0
        self.peak_of_engines = self.peak_of_all = 0

    async def play(self):
        self._end = time.monotonic() + 60 * self._options.minutes
        async with (
            Client(self._server.grpc) as self._client,
            httpx.AsyncClient(base_url=self._gateway, timeout=None, trust_env=False) as self._http,
            asyncio.TaskGroup() as group,
        ):
            chores = [group.create_task(each) for each in (self._kill(), self._measure())]
            await asyncio.gather(*map(self._call, range(self._options.callers)))
            for chore in chores:
                chore.cancel()

    async def _call(self, caller):
        dice = random.Random(f"{self._options.seed}/{caller}")
        routes = {
            "SDK, whole": self._generate,
            "SDK, streamed": self._stream,
            "Gateway, whole": self._complete,
            "Gateway, streamed": self._complete_in_events,
        }
        while time.monotonic() < self._end:
            model = dice.choice(list(self._cases))
            for route in dice.choices(list(routes), k=dice.randint(1, _MOST_IN_A_ROW)):
                await self._ask(route, routes[route], model, *dice.choice(self._cases[model]))
            await asyncio.sleep(dice.expovariate(1))

    async def _ask(self, route, send, model, prompt, expected):
        began = time.monotonic()
        try:
            async with asyncio.timeout(_LONGEST_WAIT):
                text = await send(model, prompt)
        except (TritonVLLMError, httpx.HTTPError, TimeoutError, ValueError) as error:
            self._fail(f"{route}, {model}: {error!r}")
            return
        if text == expected:
            self.answered[route] += 1
        else:
            self._fail(f"{route}, {model}: wrong text, {text!r} for {expected!r}")
        self.slowest = max(self.slowest, time.monotonic() - began)

    def _fail(self, what):
        say(what)
        self.failures[what] += 1

    async def _generate(self, model, prompt):
        return (await self._client.generate(prompt, model=model, **_GREEDY)).text

    async def _stream(self, model, prompt):
        async with self._client.stream(prompt, model=model, **_GREEDY) as stream:
            return "".join([chunk.text async for chunk in stream])

    async def _complete(self, model, prompt):
        return _text_of(await self._post(model=model, prompt=prompt))

    async def _complete_in_events(self, model, prompt):
        lines = (await self._post(model=model, prompt=prompt, stream=True)).splitlines()
        return "".join(_text_of(line[5:]) for line in lines if line.startswith("data: {"))

    async def _post(self, **body):
        return (await self._http.post("/v1/completions", json=body | _GREEDY)).text

    async def _kill(self):
        dice = random.Random(self._options.seed)
        while time.monotonic() < self._end:
            await asyncio.sleep(self._options.kill_every * dice.uniform(0.5, 1.5))
            [kind] = dice.choices(VICTIMS, weights=[2, 2, 1])
            if found := [each for each in self._server.processes() if role(each) == kind]:
                send_signal([dice.choice(found)], signal.SIGKILL)
                self.kills[kind] += 1

    async def _measure(self):
        while True:
            await asyncio.gather(asyncio.to_thread(self._sample), asyncio.sleep(1))

    def _sample(self):
        processes = tree(self._server.launcher)
        roots = (each for each in processes if role(each) in VICTIMS)
        engines = {member for root in roots for member in tree(root)}
        held = pss(engines)
        self.peak_of_engines = max(self.peak_of_engines, held)
        self.peak_of_all = max(self.peak_of_all, held + pss(set(processes) - engines))


def _text_of(reply):
    if "choices" not in (fields := json.loads(reply)):
        raise ValueError(reply)
    return fields["choices"][0]["text"]
