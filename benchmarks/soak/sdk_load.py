"""Requests through the SDK."""

import contextlib

from benchmarks.soak.ledger import ANSWERED, LEFT
from triton_vllm_client import TritonVLLMError

BAD_SAMPLING = (
    {"max_tokens": 5.5},
    {"min_tokens": 1.5},
    {"ignore_eos": 1},
    {"temperature": -1},
    {"temprature": 1},
    {"n": 10_000},
    {"logit_bias": {"99999": 1}},
    {"allowed_token_ids": [99_999]},
    {"structured_outputs": {"regex": "("}},
    {"lora_name": "missing"},
)
TOO_LONG = "x" * 3000
REFUSED = ("INVALID_ARGUMENT", "NOT_FOUND")


def bad_input(case, dice):
    """A prompt and sampling fields, one of which must be refused."""
    if dice.random() < 0.2:
        return TOO_LONG, case.sampling
    return case.prompt, case.sampling | dice.choice(BAD_SAMPLING)


async def one_request(client, ledger, cases, dice):
    case = dice.choice(cases)
    prompt, sampling = case.prompt, case.sampling
    ways = {"streamed": 8, "whole": 4, "left early": 2, "deadline": 1, "bad input": 1}
    [way] = dice.choices(list(ways), list(ways.values()))
    allowed = {"left early": (LEFT, ANSWERED), "deadline": ("DEADLINE_EXCEEDED", ANSWERED)}
    allowed["bad input"] = REFUSED
    if way == "bad input":
        prompt, sampling = bad_input(case, dice)
    timeout = dice.uniform(0.01, 0.5) if way == "deadline" else None
    with ledger.request(f"SDK, {way}", case, *allowed.get(way, ())) as entry, noting_error(entry):
        if way == "whole":
            entry.text = (await client.generate(prompt, sampling=sampling)).text
            entry.endings.append(ANSWERED)
            return
        enough = dice.randint(1, 40) if way == "left early" else None
        async for chunk in client.stream(prompt, sampling=sampling, timeout=timeout):
            entry.text += chunk.text
            if chunk.finish_reason:
                entry.endings.append(ANSWERED)
            elif enough and len(entry.text) >= enough:
                entry.endings.append(LEFT)
                break


@contextlib.contextmanager
def noting_error(entry):
    try:
        yield
    except TritonVLLMError as error:
        entry.endings.append(error.code)
        entry.detail = error.message
