"""Requests over HTTP: the gateway's completions route, and Triton's own generate route."""

import json

import aiohttp

from benchmarks.soak.ledger import ANSWERED, LEFT, MAX_TOKENS, UNAVAILABLE, code_of
from benchmarks.soak.sdk_load import REFUSED, TOO_LONG

_CODES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 503: UNAVAILABLE}
_BAD_FIELDS = ({"max_tokens": "many"}, {"temperature": -1}, {"prompt": TOO_LONG}, {"model": "none"})


async def one_completion(session, url, ledger, cases, dice):
    case = dice.choice(cases)
    [way] = dice.choices(["streamed", "whole", "hung up", "bad input"], [6, 3, 2, 1])
    body = {"model": case.adapter or "vllm_model", "prompt": case.prompt, "temperature": 0}
    body |= {"max_tokens": MAX_TOKENS, "stream": way != "whole"}
    if way == "bad input":
        body |= dice.choice(_BAD_FIELDS)
    allowed = {"hung up": (LEFT, ANSWERED), "bad input": REFUSED}.get(way, ())
    with ledger.request(f"Gateway, {way}", case, *allowed) as entry:
        async with session.post(f"{url}/v1/completions", json=body) as reply:
            if reply.status != 200:
                entry.endings.append(_CODES.get(reply.status, f"HTTP {reply.status}"))
                entry.detail = await reply.text()
            elif way == "whole":
                _add(entry, await reply.json())
            else:
                await _read_events(reply, entry, dice.randint(1, 40) if way == "hung up" else None)


async def _read_events(reply, entry, enough):
    async for line in reply.content:
        if line.startswith(b"data: {"):
            _add(entry, json.loads(line[6:]))
        if enough and len(entry.text) >= enough and not entry.endings:
            entry.endings.append(LEFT)
            reply.close()
            return


def _add(entry, event):
    if error := event.get("error"):
        entry.detail = json.dumps(error)
        is_unavailable = error.get("code") == 503 or "unavailable" in entry.detail.lower()
        entry.endings.append(UNAVAILABLE if is_unavailable else "an error event")
    for choice in event.get("choices", ()):
        entry.text += choice["text"]
        entry.endings += [ANSWERED] * bool(choice["finish_reason"])


async def one_generate(session, url, ledger, cases, dice):
    case = dice.choice(cases)
    body = {"text_input": case.prompt, "exclude_input_in_output": True, "parameters": case.sampling}
    with ledger.request("Triton's HTTP, whole", case) as entry:
        try:
            async with session.post(f"{url}/v2/models/vllm_model/generate", json=body) as reply:
                answer = await reply.json(content_type=None)
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            answer = {"error": f"{UNAVAILABLE}: {error!r}"}
        entry.text, entry.detail = answer.get("text_output", ""), answer.get("error", "")
        entry.endings.append(code_of(entry.detail) if entry.detail else ANSWERED)
