"""Compare this checkout with the last release, in one run in which the two take turns.

throughput  The one-layer model at 256 streams. Each side's SDK and gateway call its own server.
start       SmolLM2, untuned: from llm-server to an answer, and from an engine's kill to the next.
sleep       Ten sleeping SmolLM2s: their server's memory, and from a request to one to its answer.
            The release cannot sleep: its figures are one model's memory and time to start.

Each side keeps its best turn, so a first start that fills caches does not count.
"""

import argparse
import collections
import contextlib
import dataclasses
import sys
import time

import httpx

from benchmarks.common import (
    describe_machine,
    find_device,
    markdown_table,
    positive,
    prepare_process,
    say,
)
from benchmarks.serving import suites
from benchmarks.serving.arena import MODEL_NAME, Arena
from benchmarks.serving.tournament import compare_texts
from tests.support.processes import is_alive, pss
from tests.support.release import COMMIT, ReleasedServer, release_root
from tests.support.server import Model, Server
from tests.support.waiting import wait_until
from tests.support.weights import SMOLLM

OURS = "This checkout"
SIDES = {COMMIT: ReleasedServer, OURS: Server}
CLIENTS = {"sdk": "SDK", "plain": "Plain gRPC client", "gateway": "Gateway"}
QUESTION = {
    "text_input": "one, two, three, four,",
    "exclude_input_in_output": True,
    "parameters": {"max_tokens": 5, "temperature": 0},
}
SLEEPERS = 10
ANSWER = " five, six, seven"


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.release",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, count = parser.add_argument, positive(int)
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    add("--repeats", type=count, metavar="N", help="turns a side: 4 for throughput, else 2")
    add("--streams", type=count, default=suites.HEADLINE.streams, metavar="N")
    return parser.parse_args()


def turns(repeats):
    """Another order each round, so that neither side always follows the other."""
    return [side for repeat in range(repeats) for side in list(SIDES)[:: -1 if repeat % 2 else 1]]


def throughput(options):
    """Yields what was measured, on which side, and the figure. Likewise `start`."""
    cell = dataclasses.replace(
        suites.HEADLINE, streams=options.streams, requests=2 * options.streams
    )
    device = find_device()
    suite = suites.build("tiny", "matched", [suites.Match(cell, options.clients, 1)], device)
    expected = None
    with contextlib.ExitStack() as stack:
        arenas = {side: stack.enter_context(Arena(suite, device, SIDES[side])) for side in SIDES}
        for arena in arenas.values():
            arena.start()
            for client in options.clients:
                arena.play(client, dataclasses.replace(cell, max_tokens=8))
        for client in options.clients:
            for side in turns(options.repeats or 4):
                run = arenas[side].play(client, cell)
                expected = expected or run["texts"]
                if compare_texts(run["texts"], expected, is_exact=True)["wrong_text"]:
                    sys.exit(f"{side}, {client}: the texts differ from the first turn's")
                speed = cell.requests * cell.max_tokens / run["seconds"]
                yield f"{CLIENTS[client]}, tokens/s", side, speed


def start(options):
    for side in turns(options.repeats or 2):
        server = SIDES[side]({MODEL_NAME: Model({"model": SMOLLM})}, verbose=False)
        began = time.perf_counter()
        with server:
            wait_for_an_answer(server)
            yield "From llm-server to the first answer, s", side, time.perf_counter() - began
            engine, began = server.kill_engine(), time.perf_counter()
            wait_for_an_answer(server)
            seconds = time.perf_counter() - began
            assert not is_alive(engine), "the engine outlived its kill"
            yield "From an engine's kill to the next answer, s", side, seconds


def sleep(options):
    wake, memory = "From a request to a sleeping model to its answer, s", "Ten asleep, PSS in MiB"
    for turn, side in enumerate(turns(options.repeats or 2)):
        names = [f"model{number}" for number in range(SLEEPERS if side == OURS else 1)]
        flags = ["--on-demand", "--idle-timeout=1"] * (side == OURS)
        models = dict.fromkeys(names, Model({"model": SMOLLM}))
        server = SIDES[side](models, flags=flags, verbose=False)
        began = time.perf_counter()
        with server:
            if side == OURS:
                began = time.perf_counter()
            wait_for_an_answer(server, names[turn % len(names)])
            yield wake, side, time.perf_counter() - began
            if side == OURS:
                wait_until_all_sleep(server)
            yield memory, side, pss(server.processes()) / 2**20


def wait_until_all_sleep(server):
    def holds_memory():
        return any(server.status(name).memory_bytes for name in server.model_names)

    wait_until(lambda: not holds_memory(), "the models to sleep")


def wait_for_an_answer(server, model=MODEL_NAME):
    with httpx.Client(base_url=server.http, trust_env=False, verify=False, timeout=300) as http:

        def ask():
            reply = http.post(f"/v2/models/{model}/generate", json=QUESTION)
            return reply.json().get("text_output")

        text = wait_until(ask, "an answer", 600)
    assert text == ANSWER, text


PARTS = {"throughput": (throughput, max), "start": (start, min), "sleep": (sleep, min)}


def rows(measurements, best):
    figures = collections.defaultdict(lambda: {side: [] for side in SIDES})
    for what, side, figure in measurements:
        say(f"{what}, {side}: {figure:,.1f}")
        figures[what][side].append(figure)
    for what, sides in figures.items():
        cells = [f"{best(got):,.1f} ({min(got):,.1f} to {max(got):,.1f})" for got in sides.values()]
        yield [what, *cells, f"{best(sides[OURS]) / best(sides[COMMIT]):.2f}"]


def main():
    options = parse_options()
    prepare_process()
    release_root()  # installing it is no part of its first start
    print(f"On {describe_machine()}. Each side's best turn, with the range of its turns.")
    for part in options.parts:
        measure, best = PARTS[part]
        table = markdown_table([part.title(), *SIDES, "Ratio"], rows(measure(options), best))
        print(f"\n{table}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
