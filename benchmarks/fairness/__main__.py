"""Can one caller starve or stall another? Every server runs with max_num_seqs 8.

first-token  SmolLM2: a chat's median first token during a batch job, against an idle server's.
job          SmolLM2: that job's speed when nobody else calls, against vllm serve's.
share        The one-layer model: the tokens of a caller with 8 requests open, beside one with 500.
bystander    The one-layer model, or MiniLM: a caller's longest wait for any piece during another's
             heavy request, against its longest on a quiet server; its errors; and /health.
"""

import argparse
import collections
import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.common import describe_machine, markdown_table, positive, prepare_process, say
from benchmarks.fairness import bystander, turns
from benchmarks.fairness.cases import CASES
from benchmarks.fairness.sides import OURS, VLLM_SERVE, Side

HEADINGS = {
    "job": "A job alone, against the last side",
    "first-token": "A chat's median first token (at most 4 times)",
    "share": "The small caller's share (at least 40%)",
    "bystander": "A bystander's longest wait (at most 20 times, no error)",
}
_SIDE_BY_SIDE = {
    "first-token": turns.first_token,
    "share": turns.share,
    "bystander": bystander.measure,
}


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.fairness",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, seconds = parser.add_argument, {"type": positive(float), "metavar": "SECONDS"}
    add("--parts", nargs="+", choices=HEADINGS, default=list(HEADINGS))
    add("--sides", nargs="+", choices=[OURS, VLLM_SERVE], default=[OURS, VLLM_SERVE])
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="the bystander's")
    add("--limit", default=30, help="after which a heavy caller hangs up (30)", **seconds)
    add("--vllm-serve-limit", default=4, help="the same for vllm serve (4)", **seconds)
    add("--job-rows", type=positive(int), default=16, metavar="N", help="(16)")
    add("--job-turns", type=positive(int), default=2, metavar="N", help="the best counts (2)")
    return parser.parse_args()


def parts_by_model(options):
    models = {"job": ["smollm"], "first-token": ["smollm"], "share": ["tiny"]}
    models["bystander"] = dict.fromkeys(CASES[name].model for name in options.cases)
    parts = collections.defaultdict(list)
    for part in (part for part in HEADINGS if part in options.parts):
        for model in models[part]:
            parts[model].append(part)
    return parts


def measure(part, sides, model, options):
    """Yields a row's title, a side's name, and its cell."""
    if part == "job":
        best = dict.fromkeys(sides, 0)
        for side in sides * options.job_turns:
            best[side] = max(best[side], turns.job_speed(side, options.job_rows))
        for side, speed in best.items():
            yield "Tokens/s", side.name, f"**{speed / best[sides[-1]]:.2f}**, {speed:,.0f}"
        return
    for side in sides:
        for title, cell in _SIDE_BY_SIDE[part](side, model, options):
            yield title, side.name, cell


def main():
    options = parse_options()
    prepare_process()
    tables = collections.defaultdict(lambda: collections.defaultdict(dict))
    for model, parts in parts_by_model(options).items():
        say(f"Starting {model} on {', '.join(options.sides)}")
        with contextlib.ExitStack() as stack:
            sides = [stack.enter_context(Side(name, model)) for name in options.sides]
            with ThreadPoolExecutor() as threads:
                list(threads.map(Side.start, sides))
            for part in parts:
                for title, name, cell in measure(part, sides, model, options):
                    say(f"{part}, {name}: {title}: {cell}")
                    tables[part][title][name] = cell
    print(f"On {describe_machine()}.")
    for part, rows in tables.items():
        header = [HEADINGS[part], *next(iter(rows.values()))]
        lines = [[title, *cells.values()] for title, cells in rows.items()]
        print(f"\n{markdown_table(header, lines)}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
