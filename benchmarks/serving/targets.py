"""The project's speed targets, each a ratio within one run. One that was not run is left out."""

import contextlib
from typing import NamedTuple

from benchmarks.serving.suites import HEADLINE

_MANY_STREAMS = 2048


class Target(NamedTuple):
    what: str
    measured: float
    limit: float
    is_ceiling: bool

    @property
    def met(self):
        return self.measured <= self.limit if self.is_ceiling else self.measured >= self.limit


class _NotRunError(LookupError):
    pass


class _Figures:
    def __init__(self, suite, max_tokens=None):
        self.suite, self.max_tokens = suite, max_tokens

    def runs(self, name, streams):
        runs = [
            run
            for run in self.suite["runs"]
            if (run["contender"], run["streams"], run["streamed"]) == (name, streams, True)
            and not run["adapters"]
            and self.max_tokens in (None, run["max_tokens"])
        ]
        if not runs:
            raise _NotRunError
        return runs

    def best(self, name, streams=HEADLINE.streams):
        return min(self.runs(name, streams), key=lambda run: run["seconds"])

    def speed(self, name, streams=HEADLINE.streams):
        return self.best(name, streams)["tokens_per_second"]

    def speed_up(self, name, rival, streams=HEADLINE.streams):
        return self.speed(name, streams) / self.speed(rival, streams)

    def first_token(self, name):
        return self.best(name)["first_token_ms"][0] / self.best("vllm-serve")["first_token_ms"][0]

    def tokens_a_piece(self, streams):
        run = self.best("plain", streams)
        return run["max_tokens"] / run["pieces_a_request"]

    def memory_a_stream(self, streams):
        """Growth since the warm-up, at the first run, before any larger one has raised it."""
        peak, resting = self.runs("sdk", streams)[0]["peak_mib"], self.suite["resting_mib"]["sdk"]
        growth = sum(peak[name] - resting[name] for name in resting.keys() - {"engine"})
        return max(growth, 1) / streams

    def time_to_ready(self):
        seconds = self.suite["ready_seconds"]
        if not {"llm-server", "vllm-serve"} <= seconds.keys():
            raise _NotRunError
        return seconds["llm-server"] / seconds["vllm-serve"]


_AT_LEAST, _AT_MOST = False, True
_ONE_LAYER = [
    ("SDK / bare engine", _AT_LEAST, 0.85, lambda f: f.speed_up("sdk", "bare")),
    ("`llm-client -s` / bare engine", _AT_LEAST, 0.85, lambda f: f.speed_up("llm-client", "bare")),
    ("SDK / `vllm serve`", _AT_LEAST, 1.8, lambda f: f.speed_up("sdk", "vllm-serve")),
    ("SDK / `--stream-interval 8`", _AT_LEAST, 1, lambda f: f.speed_up("sdk", "vllm-serve-8")),
    ("Plain client / `vllm serve`", _AT_LEAST, 1.2, lambda f: f.speed_up("plain", "vllm-serve")),
    ("Plain client's tokens a message", _AT_MOST, 8, lambda f: f.tokens_a_piece(HEADLINE.streams)),
    # About one token in twenty is half a character, which has no text of its own.
    ("The same, at 1 stream", _AT_MOST, 1.1, lambda f: f.tokens_a_piece(1)),
    ("First token, SDK / `vllm serve`", _AT_MOST, 0.5, lambda f: f.first_token("sdk")),
    ("First token, plain client / `vllm serve`", _AT_MOST, 1, lambda f: f.first_token("plain")),
    ("Gateway / `vllm serve`", _AT_LEAST, 0.9, lambda f: f.speed_up("gateway", "vllm-serve")),
    (
        "SDK at 2,048 streams / at 256",
        _AT_LEAST,
        0.9,
        lambda f: f.speed("sdk", _MANY_STREAMS) / f.speed("sdk"),
    ),
    (
        "Memory a stream, at 2,048 / at 256",
        _AT_MOST,
        1.25,  # linear, within the allocator's noise
        lambda f: f.memory_a_stream(_MANY_STREAMS) / f.memory_a_stream(HEADLINE.streams),
    ),
]
_UNTUNED = [
    (
        "SmolLM2 at 64 streams, SDK / `vllm serve`",
        _AT_LEAST,
        1.5,
        lambda f: f.speed_up("sdk", "vllm-serve", 64),
    ),
    (
        "SmolLM2 at 1 stream, SDK / `vllm serve`",
        _AT_LEAST,
        1,
        lambda f: f.speed_up("sdk", "vllm-serve", 1),
    ),
    ("SmolLM2's time to ready / `vllm serve`'s", _AT_MOST, 2 / 3, lambda f: f.time_to_ready()),
]


def assess(suites):
    targets = []
    for suite in suites:
        rules, max_tokens = {
            ("tiny", "matched"): (_ONE_LAYER, HEADLINE.max_tokens),
            ("smollm", "untuned"): (_UNTUNED, None),
        }.get((suite["model"], suite["tuning"]), ([], None))
        for what, is_ceiling, limit, measure in rules:
            with contextlib.suppress(_NotRunError):
                measured = measure(_Figures(suite, max_tokens))
                targets.append(Target(what, measured, limit, is_ceiling))
    return targets
