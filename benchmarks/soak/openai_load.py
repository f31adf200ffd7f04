"""Requests through the gateway, on the OpenAI and Anthropic routes. No stream may see a kill."""

import json
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.soak.ledger import ANSWERED, LEFT, MAX_TOKENS, UNAVAILABLE
from benchmarks.soak.sdk_load import REFUSED, TOO_LONG
from triton_vllm_client._policy import REBUILDING
from triton_vllm_gateway.http.responses import KEEP_ALIVE_SECONDS

_CODES = {400: "INVALID_ARGUMENT", 404: "NOT_FOUND", 503: UNAVAILABLE}
_BAD_FIELDS = ({"max_tokens": "many"}, {"temperature": -1}, {"prompt": TOO_LONG}, {"model": "none"})


def _completion_event(event):
    (choice,) = event["choices"]
    text = choice["delta"].get("content") if "delta" in choice else choice["text"]
    return event["id"], text, choice.get("finish_reason")


def _response_event(event):
    text = event["delta"] if event["type"] == "response.output_text.delta" else ""
    is_last = event["type"] in ("response.completed", "response.incomplete")
    return event.get("response", {}).get("id"), text, is_last


def _message_event(event):
    text = event.get("delta", {}).get("text")
    return event.get("message", {}).get("id"), text, event["type"] == "message_stop"


class _Route(NamedTuple):
    prompt_field: str
    length_field: str
    read: Callable  # an event's answer id, its text, and whether it is the ending


ROUTES = {
    "/v1/completions": _Route("prompt", "max_tokens", _completion_event),
    "/v1/chat/completions": _Route("messages", "max_tokens", _completion_event),
    "/v1/responses": _Route("input", "max_output_tokens", _response_event),
    "/v1/messages": _Route("messages", "max_tokens", _message_event),
}


async def one_request(session, url, chats, ledger, cases, dice):
    [way] = dice.choices(["streamed", "whole", "hung up", "bad input"], [12, 2, 2, 1])
    path = dice.choice(list(ROUTES)) if way in ("streamed", "hung up") else "/v1/completions"
    route = ROUTES[path]
    case = dice.choice(cases if route.prompt_field == "prompt" else chats)
    body = {"model": case.adapter or "vllm_model", "temperature": 0, "stream": way != "whole"}
    body |= {route.prompt_field: case.prompt, route.length_field: MAX_TOKENS}
    if way == "bad input":
        body |= dice.choice(_BAD_FIELDS)
    allowed = {"hung up": (LEFT, ANSWERED), "bad input": REFUSED}.get(way, ())
    enough = dice.randint(1, 40) if way == "hung up" else None
    with ledger.request(f"{path}, {way}", case, *allowed) as entry:
        entry.outlives_kills = way in ("streamed", "hung up")
        async with session.post(url + path, json=body) as reply:
            if reply.status != 200:
                entry.endings.append(_CODES.get(reply.status, f"HTTP {reply.status}"))
                entry.detail = await reply.text()
            elif way == "whole":
                add_event(entry, route, await reply.json())
            else:
                await _read_events(reply, entry, route, enough)


async def _read_events(reply, entry, route, enough):
    async for line in reply.content:
        if line.startswith(b"data: {"):
            add_event(entry, route, json.loads(line[6:]))
        if enough and len(entry.text) >= enough and not entry.endings:
            entry.endings.append(LEFT)
            reply.close()
            return


def add_event(entry, route, event):
    if error := event.get("error"):
        entry.detail = json.dumps(error)
        entry.endings.append(_ending_of(error, entry))
        return
    answer_id, text, is_last = route.read(event)
    entry.ids |= {answer_id} - {None}
    entry.text += text or ""
    entry.endings += [ANSWERED] * bool(is_last)


def _ending_of(error, entry):
    if error.get("code") in REBUILDING:
        return UNAVAILABLE
    # A bad request that waits so long for a restart has had its 200 by the time it is refused.
    is_late = not entry.text and time.monotonic() - entry.began >= KEEP_ALIVE_SECONDS
    is_refusal = error.get("type") == "invalid_request_error"
    return _CODES[400] if is_late and is_refusal else "an error event"
