"""Bursts of plain requests on one gRPC stream, judged once the stream has closed, so that a late
second ending is seen too."""

import asyncio
import contextlib
import secrets

from benchmarks.soak.ledger import ANSWERED, LEFT, UNAVAILABLE, code_of
from benchmarks.soak.sdk_load import REFUSED, bad_input
from tests.support.plain import PlainClient
from triton_vllm_protocol.tensors import FINISH_REASON, UNFINISHED

# grpc.aio says this, in place of the stream's status, when a write meets the stream's end.
_FAILED_WRITE = "INTERNAL: Internal error from Core"
_WAYS = {"streamed": 6, "whole": 3, "aborted": 2, "deadline": 1, "bad input": 2}
_ALLOWED = {
    "aborted": ("CANCELLED", ANSWERED),
    "deadline": ("DEADLINE_EXCEEDED", ANSWERED),
    "bad input": REFUSED,
    "gRPC cancel": (LEFT, ANSWERED),
    "gRPC deadline": ("DEADLINE_EXCEEDED", ANSWERED),
}


async def one_burst(url, ledger, cases, dice):
    [fate] = dice.choices([None, "gRPC cancel", "gRPC deadline"], [4, 1, 1])
    deadline = dice.uniform(0.01, 0.5) if fate == "gRPC deadline" else None
    sent = []
    with contextlib.ExitStack() as entries:
        async with PlainClient(url, deadline=deadline) as client:
            for way in dice.choices(list(_WAYS), list(_WAYS.values()), k=dice.randint(1, 8)):
                way, case = fate or way, dice.choice(cases)
                request = ledger.request(f"Plain, {way}", case, *_ALLOWED.get(way, ()))
                token = secrets.token_hex(16) if way == "aborted" else None
                entry = entries.enter_context(request)
                sent.append((entry, client.send(**_inputs(way, case, token, dice)), token))
            await asyncio.sleep(dice.uniform(0, 0.3))
            if fate == "gRPC cancel":
                client.cancel()
            elif tokens := [token for _, _, token in sent if token]:
                client.send(control={"op": "abort", "tokens": tokens})
            for _, call, _ in sent:
                await call.closed()
        for entry, call, _ in sent:
            _fill(entry, call, fate)
            if call.finals > 1:
                ledger.violate("a request got two final flags", repr(entry))
        if client.strays and not fate:
            ledger.violate("a message came under an unknown id", str(client.strays[0]))


def _inputs(way, case, token, dice):
    prompt, sampling = bad_input(case, dice) if way == "bad input" else (case.prompt, case.sampling)
    inputs = {"text_input": prompt, "sampling_parameters": sampling, "stream": way != "whole"}
    if token:
        inputs["abort_token"] = token
    if way == "deadline":
        inputs["timeout_seconds"] = dice.uniform(0.01, 0.5)
    return inputs | {"exclude_input_in_output": True, "return_finish_reason": True}


def _fill(entry, call, fate):
    entry.text, entry.detail = call.text, call.error or ""
    entry.endings += [ANSWERED for [reason] in call.column(FINISH_REASON) if reason != UNFINISHED]
    entry.endings += [code_of(error) for error in call.errors]
    if not entry.endings and call.stream_error:
        code = code_of(call.stream_error)
        if call.stream_error == _FAILED_WRITE:
            code = "DEADLINE_EXCEEDED" if fate == "gRPC deadline" else UNAVAILABLE
        entry.endings.append(LEFT if code == "CANCELLED" else code)
