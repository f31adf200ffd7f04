"""Runs one suite: a warm-up, then rounds in which every contender plays every cell."""

import dataclasses

from benchmarks.common import say

# A batch's make-up changes the rounding, so a rare near tie may go either way even in float32.
LEAST_SAME_TEXT = 0.98
_WARM_UP_STREAMS, _WARM_UP_TOKENS = 16, 8


def play(arena):
    """The suite's results, as plain data."""
    suite = arena.suite
    resting = _warm_up(arena)
    runs, expected = [], {}
    for repeat in range(max(match.repeats for match in suite.matches)):
        for match in suite.matches:
            if repeat >= match.repeats:
                continue
            # Another order each round, so that no contender always follows the same one.
            for name in match.contenders[:: -1 if repeat % 2 else 1]:
                run = {"contender": name, **dataclasses.asdict(match.cell)}
                run |= arena.play(name, match.cell)
                run["tokens_per_second"] = run["requests"] * run["max_tokens"] / run["seconds"]
                run |= _compare(run.pop("texts"), expected, arena, match.cell)
                runs.append(run)
                say(f"round {repeat + 1}, {describe(run)}, {name}: {_verdict(run)}")
    return {
        "model": suite.name,
        "tuning": suite.tuning,
        "settings": suite.settings | {"model": suite.name},
        "env": suite.env,
        "dtypes": arena.dtypes,
        "ready_seconds": arena.ready_seconds,
        "resting_mib": resting,
        "runs": runs,
    }


def describe(run):
    mode = "streamed" if run["streamed"] else "whole"
    size = f"{run['requests']:,} requests of {run['max_tokens']} tokens"
    streams = f"{run['streams']:,} stream{'s' * (run['streams'] > 1)}"
    return f"{streams}, {mode}, {size}{', two adapters' * bool(run['adapters'])}"


def _warm_up(arena):
    """Returns each contender's memory afterwards."""
    streams = min(_WARM_UP_STREAMS, max(match.cell.streams for match in arena.suite.matches))
    small = {"streams": streams, "requests": streams, "max_tokens": _WARM_UP_TOKENS}
    turns = dict.fromkeys(
        (name, dataclasses.replace(match.cell, **small))
        for match in arena.suite.matches
        for name in match.contenders
    )
    return {name: arena.play(name, cell)["peak_mib"] for name, cell in turns}


def _compare(texts, expected, arena, cell):
    """Compare with the first answers to the same requests, streamed or whole."""
    first = expected.setdefault((cell.requests, cell.max_tokens, cell.adapters), texts)
    same = sum(bool(a) and a == b for a, b in zip(texts, first, strict=True))
    # In lower precision near ties are common, and untuned servers choose their own precision.
    dtypes = set(arena.dtypes.values()) or {arena.suite.settings.get("dtype", "float32")}
    is_exact = dtypes == {"float32"}
    is_wrong = is_exact and same < LEAST_SAME_TEXT * len(texts)
    return {"same_text": same / len(texts), "wrong_text": is_wrong or not any(texts)}


def _verdict(run):
    return f"{run['tokens_per_second']:,.0f} tokens/s" + ", WRONG TEXT" * run["wrong_text"]
