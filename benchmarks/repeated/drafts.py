"""Answers that can be drafted, beside llama.cpp, and prose that cannot, beside ourselves."""

import contextlib
import itertools
import secrets
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import say
from benchmarks.repeated.setting import PARAGRAPHS, chat, client, ours
from benchmarks.serving import llama_cpp
from benchmarks.serving.child import HttpServer
from tests.support.endpoints import free_port
from tests.support.weights import SMOLLM

_ROUNDS, _PASSAGES, _SETTLE_SECONDS = 2, 8, 0.3
_KEYS = ["mentions_a_builtin_function", "describes_an_exception", "is_suitable_for_beginners"]
_KEYS += ["needs_a_longer_example"]
_SCHEMA = {"type": "object", "properties": {key: {"type": "boolean"} for key in _KEYS}}
_SCHEMA |= {"required": _KEYS, "additionalProperties": False}
_ANSWER_IN_JSON = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": _SCHEMA}}
_WORK = {
    "Copying": ("Repeat this text exactly:", {"ignore_eos": True}),
    "Editing": ("Repeat this text, and correct its spelling:", {"ignore_eos": True}),
    "JSON": (
        f"Judge this text as JSON, by {', '.join(_KEYS)}:",
        {"response_format": _ANSWER_IN_JSON},
    ),
}


def _passages(work):
    """Of 110 tokens or more. One to edit has three words misspelt."""
    for text in [each for each in PARAGRAPHS if 95 <= len(each.split()) <= 130][:_PASSAGES]:
        words = text.split()
        long = [place for place, word in enumerate(words) if word.isalpha() and len(word) > 5]
        for place in long[2::6][:3] if work == "Editing" else ():
            words[place] = words[place][:3] + words[place][4:]
        yield " ".join(words[:25] if work == "JSON" else words)


def _rate(http, work):
    """Tokens a second, with no prompt in any cache."""
    (order, fields), tokens, began = _WORK[work], 0, time.perf_counter()
    for passage in _passages(work):
        anew = {"cache_salt": secrets.token_hex(), "cache_prompt": False}
        reply = chat(http, f"{order}\n\n{passage}", max_tokens=110, **fields, **anew)
        tokens += reply["usage"]["completion_tokens"]
    return tokens / (time.perf_counter() - began)


def against_llama_cpp():
    line, best = llama_cpp.command(SMOLLM, "f16", 1), {}
    with contextlib.ExitStack() as stack:
        sides = {"ours": stack.enter_context(ours())[1]}
        for name, flags in {"plain": [], "n-gram": ["--spec-type", "ngram-simple"]}.items():
            peer = stack.enter_context(HttpServer(name, line + flags, free_port()))
            peer.wait_until_ready()
            sides[name] = stack.enter_context(client(peer.port))
        for _, work, side in itertools.product(range(_ROUNDS), _WORK, sides):
            time.sleep(_SETTLE_SECONDS)
            rate = _rate(sides[side], work)
            best[work, side] = max(best.get((work, side), 0), rate)
            say(f"{work}, {side}: {rate:,.0f} tokens/s")
    targets = {(work, "plain"): 3.5 for work in ("Copying", "Editing")} | {("JSON", "plain"): 2.5}
    targets |= {(work, "n-gram"): 1.5 for work in ("Copying", "Editing")}
    for (work, peer), target in targets.items():
        name = f"{work}, tokens/s, against llama.cpp{' with n-gram drafts' * (peer == 'n-gram')}"
        yield name, best[work, "ours"], best[work, peer], "at least", target


def _prose_seconds(http, streams, round):
    def tell(stream):
        fields = {"temperature": 0.8, "top_p": 0.95, "seed": round * streams + stream}
        chat(http, f"Tell me story {fields['seed']}.", max_tokens=96, ignore_eos=True, **fields)

    time.sleep(_SETTLE_SECONDS)
    with ThreadPoolExecutor(streams) as pool:
        began = time.perf_counter()
        list(pool.map(tell, range(streams)))
        return time.perf_counter() - began


def prose():
    """The gap is smaller than a machine's noise, so it takes the median of many pairs."""
    off = ours("--cache-size", 0, speculation=False, block_size=128)
    with ours() as (_, http), off as (_, plain):
        for streams, rounds in {1: 21, 16: 15, 64: 7}.items():
            pairs = []
            for round in range(1 + rounds):
                sides = (http, plain)[:: -1 if round % 2 else 1]
                seconds = {side: _prose_seconds(side, streams, round) for side in sides}
                pairs.append([96 * streams / seconds[side] for side in (http, plain)])
            ratio = statistics.median(on / off for on, off in pairs[1:])
            rates = next(pair for pair in pairs if pair[0] / pair[1] == ratio)
            yield f"Prose at {streams} streams, against all of this off", *rates, "at least", 0.97
