"""A long conversation's first token after its model has slept."""

import time

from benchmarks.common import say
from benchmarks.repeated.setting import WORDS, chat, ours
from tests.support.waiting import wait_until

_LENGTH, _ROUNDS = 3000, 3


def _timed(http, *turns):
    roles = ("user", "assistant", "user")
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    began = time.perf_counter()
    chat(http, "", messages=messages, max_tokens=1)
    return time.perf_counter() - began


def first_token():
    """Waking takes as long either way, so a short request does that first."""
    anew, again = [], []
    with ours("--on-demand", "--idle-timeout", 2) as (server, http):
        for round in range(_ROUNDS):
            text = " ".join(WORDS[500 * round :][:_LENGTH])
            _timed(http, "Hello")
            anew.append(_timed(http, text))
            wait_until(lambda: server.status().state == "sleeping", "the model to sleep")
            waking = _timed(http, "Hello")
            again.append(_timed(http, text, "I have read it.", "What was it about?"))
            say(f"Anew {anew[-1]:.2f} s; waking {waking:.2f} s, and then {again[-1]:.2f} s")
    name = "Seconds to read 3,000 words anew, against after a sleep"
    yield name, min(anew), min(again), "at least", 5
