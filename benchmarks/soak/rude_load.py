"""Callers that take more than their share. Only they may be refused for it."""

import asyncio

from benchmarks.fairness.caller import encode
from benchmarks.fairness.cases import CASES
from benchmarks.soak import sdk_load
from benchmarks.soak.ledger import ANSWERED, Case
from triton_vllm_protocol.errors import ResourceExhaustedError

FLOOD = "Flood"
OVERLOADED = ResourceExhaustedError.code
_HEAVY = ("logprobs", "scoring", "tokenize", "truncate")
_PAUSE = 3
_NO_TEXT = Case("", None, "")


def queue_limit(callers):
    """Twice the most that the modest callers hold, so that only rude ones can fill it."""
    return 8 * max(callers, 16)


async def one_flood(client, size, ledger, cases, dice):
    """`client` must not retry, so that each refusal is seen."""

    async def one(case):
        request = ledger.request(FLOOD, case, ANSWERED, OVERLOADED)
        with request as entry, sdk_load.noting_error(entry):
            entry.text = (await client.generate(case.prompt, sampling=case.sampling)).text
            entry.endings.append(ANSWERED)

    await asyncio.gather(*map(one, dice.choices(cases, k=size)))


async def one_heavy_request(client, ledger, cases, dice):
    name = dice.choice(_HEAVY)
    body = encode(CASES[name].body())
    request = ledger.request(f"Heavy, {name}", _NO_TEXT, ANSWERED, OVERLOADED)
    with request as entry, sdk_load.noting_error(entry):
        async with client.relay(CASES[name].path, body, caller="heavy") as reply:
            async for _ in reply:
                pass
        entry.endings.append(ANSWERED if reply.status == 200 else f"HTTP {reply.status}")
    await asyncio.sleep(_PAUSE)
