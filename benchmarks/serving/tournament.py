"""Runs one suite: a warm-up, then rounds in which every contender plays every cell."""

import dataclasses

from benchmarks.common import say
from benchmarks.serving.suites import TINY

# A batch's make-up changes the rounding, so a rare near tie may go either way even in float32.
LEAST_SAME_TEXT = 0.98
_WARM_UP_STREAMS, _WARM_UP_TOKENS = 16, 8


def play(arena):
    """The suite's results, as plain data."""
    suite = arena.suite
    _warm_up(arena)
    # In lower precision near ties are common, and untuned servers choose their own precision.
    is_exact = suite.name in TINY or set(arena.dtypes.values()) == {"float32"}
    runs, first_answers = [], {}
    for repeat in range(max(match.repeats for match in suite.matches)):
        for match in suite.matches:
            if repeat >= match.repeats:
                continue
            cell = dataclasses.replace(
                match.cell, round=(repeat + 1) * bool(match.cell.prompt_words)
            )
            # Another order each round, so that no contender always follows the same one.
            for name in match.contenders[:: -1 if repeat % 2 else 1]:
                run = {"contender": name, **dataclasses.asdict(cell)} | arena.play(name, cell)
                run["tokens_per_second"] = cell.tokens / run["seconds"]
                texts = run.pop("texts")
                if cell.sampled:
                    run["wrong_text"] = not all(texts)
                else:
                    same_requests = dataclasses.replace(cell, streams=0, streamed=False)
                    expected = first_answers.setdefault(same_requests, texts)
                    run |= compare_texts(texts, expected, is_exact=is_exact)
                runs.append(run)
                say(f"round {repeat + 1}, {describe(run)}, {name}: {_verdict(run)}")
    return {
        "model": suite.name,
        "tuning": suite.tuning,
        "settings": suite.settings | {"model": suite.name},
        "env": suite.env,
        "dtypes": arena.dtypes,
        "ready_seconds": arena.ready_seconds,
        "runs": runs,
    }


def describe(run):
    if run["prompt_words"]:
        return f"Reading {run['requests']} prompts of {run['prompt_words']} words"
    mode = f"{'streamed' if run['streamed'] else 'whole'} {run['route']}"
    mode += ", sampled" * run["sampled"]
    mode += f", after {run['context_words']:,} words" * bool(run["context_words"])
    size = f"{run['requests']:,} requests of {run['max_tokens']} tokens"
    streams = f"{run['streams']:,} stream{'s' * (run['streams'] > 1)}"
    return f"{streams}, {mode}, {size}{', two adapters' * bool(run['adapters'])}"


def _warm_up(arena):
    streams = min(_WARM_UP_STREAMS, max(match.cell.streams for match in arena.suite.matches))
    small = {"streams": streams, "requests": streams, "max_tokens": _WARM_UP_TOKENS}
    turns = dict.fromkeys(
        (name, dataclasses.replace(match.cell, **small))
        for match in arena.suite.matches
        if not (match.cell.prompt_words or match.cell.context_words)
        for name in match.contenders
    )
    for match in arena.suite.matches:
        if match.cell.context_words:  # which every contender reads once
            turns |= dict.fromkeys((name, match.cell) for name in match.contenders)
    for name, cell in turns:
        arena.play(name, cell)


def compare_texts(texts, expected, *, is_exact):
    same = sum(bool(a) and a == b for a, b in zip(texts, expected, strict=True)) / len(texts)
    is_wrong = not any(texts) or (is_exact and same < LEAST_SAME_TEXT)
    return {"same_text": same, "wrong_text": is_wrong}


def _verdict(run):
    return f"{run['tokens_per_second']:,.0f} tokens/s" + ", WRONG TEXT" * run.get("wrong_text", 0)
