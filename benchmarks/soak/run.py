"""The soak itself: load throughout, kills in its first part, memory watched in the rest."""

import asyncio
import contextlib
import functools
import random
import time

import aiohttp

from benchmarks import careless
from benchmarks.common import say
from benchmarks.soak import http_load, openai_load, plain_load, rude_load, sdk_load
from benchmarks.soak.memory import MemoryWatch
from tests.support.processes import is_alive
from tests.support.waiting import eventually
from triton_vllm_client import Client, Retry

_KILLING_SHARE = 0.45
_PATIENCE = 280  # for a request's ending, well above the SDK's own wait for a server
_GRACE = 5  # after an outage, for clients to reconnect
_MEMORY_SAMPLES = 90


class Soak:
    def __init__(self, server, gateway_url, ledger, cases, chats, options):
        self.server, self.gateway_url = server, gateway_url
        self.ledger, self.cases, self.chats, self.options = ledger, cases, chats, options
        self.dice = random.Random(options.seed)
        self.recoveries = []  # what was killed, and the seconds until the model served again
        self.killed_clients = 0
        self._is_over = False

    async def run(self):
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        session = aiohttp.ClientSession(connector=connector)
        client = Client(self.server.grpc, on_retry=self._note_retry)
        rude = Client(self.server.grpc, retry=Retry(max_wait=0))
        async with client, rude, session, asyncio.TaskGroup() as tasks:
            sdk = functools.partial(sdk_load.one_request, client)
            plain = functools.partial(plain_load.one_burst, self.server.grpc)
            gateway = functools.partial(
                openai_load.one_request, session, self.gateway_url, self.chats
            )
            generate = functools.partial(http_load.one_generate, session, self.server.http)
            mix = [sdk, plain, gateway, generate, sdk, plain, gateway, sdk, gateway]
            for index in range(self.options.callers):
                tasks.create_task(self._keep_calling(mix[index % len(mix)]))
            size = rude_load.queue_limit(self.options.callers) * 3 // 2
            flood = functools.partial(rude_load.one_flood, rude, size)
            for send in (flood, functools.partial(rude_load.one_heavy_request, rude)):
                tasks.create_task(self._keep_calling(send))
            tasks.create_task(self._keep_killing_clients())
            await self._kill_in_turn(self.options.seconds * _KILLING_SHARE)
            await self._watch_memory(self.options.seconds * (1 - _KILLING_SHARE))
            self._is_over = True

    def _note_retry(self, report):
        if report.error.code == rude_load.OVERLOADED:
            self.ledger.violate("a modest caller was refused, and tried again", str(report.error))

    async def _keep_calling(self, send):
        while not self._is_over:
            # The ledger has already counted a request that never ended.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE):
                    await self._call(send)
            # Requests fail at once during an outage, and must leave the cores to the recovery.
            await asyncio.sleep(0.5 if self.ledger.is_outage else 0)

    async def _call(self, send):
        try:
            await send(self.ledger, self.cases, self.dice)
        except Exception as error:
            self.ledger.violate("a caller met an unexpected exception", repr(error))
            await asyncio.sleep(1)

    async def _keep_killing_clients(self):
        while not self._is_over:
            life = self.dice.uniform(0.2, 1.5)
            await careless.run_and_kill(
                self.server.grpc, callers=4, seconds=life, seed=self.dice.random()
            )
            self.killed_clients += 1
            await asyncio.sleep(4)

    async def _kill_in_turn(self, seconds):
        began, kills = time.monotonic(), self.options.kills
        for index, victim in enumerate(kills):
            due = began + seconds * (index + 0.3) / len(kills)
            await asyncio.sleep(max(2 * _GRACE, due - time.monotonic()))
            await self._kill(victim)
        await asyncio.sleep(max(0, began + seconds - time.monotonic()))

    async def _kill(self, victim):
        self.ledger.begin_outage()
        began, engine = time.monotonic(), self.server.engine()
        if victim == "front-end":
            self.server.front_end().kill()
        else:
            getattr(self.server, f"kill_{victim}")()

        def has_recovered():
            time.sleep(0.5)
            return not is_alive(engine) and self.server.engine() and self.server.is_serving()

        await eventually(has_recovered, f"recovery from the {victim}'s death", timeout=600)
        self.ledger.end_outage(_GRACE)
        self.recoveries.append((victim, time.monotonic() - began))
        say(f"Killed the {victim}; serving again after {self.recoveries[-1][1]:.0f} s")

    async def _watch_memory(self, seconds):
        say(f"No more server kills; watching memory for {seconds:.0f} s")
        self.memory = MemoryWatch(self.server)
        for _ in range(_MEMORY_SAMPLES):
            await asyncio.sleep(seconds / _MEMORY_SAMPLES)
            self.memory.sample()
