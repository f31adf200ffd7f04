"""Ten models share a budget of 4 GiB under random traffic, while their processes are killed.

Exits with 1 if a request fails, if a text is not that model's by transformers, or if the PSS of
the engines and the warm parent together passes the budget.
"""

import argparse
import sys

import uvloop

from benchmarks.common import describe_machine, markdown_table, positive, prepare_process, say
from benchmarks.many_models.models import make_cases, make_weights
from benchmarks.many_models.run import Run
from tests.support.endpoints import free_port
from tests.support.models import EXACT
from tests.support.server import Model, Server

BUDGET_GIB = 4


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.many_models",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--minutes", type=positive(float), default=10, help="the last requests add to it")
    add("--callers", type=positive(int), default=6, help="callers at once")
    add("--kill-every", type=positive(float), default=20, metavar="SECONDS", help="on average")
    add("--seed", type=int, default=0, help="for the choice of requests and victims")
    return parser.parse_args()


def violations(run, server):
    yield from (f"{what} ({count})" for what, count in run.failures.items())
    yield from (f"llm-server stepped in: {why}" for why in server.restarts())
    if run.peak_of_engines > BUDGET_GIB * 2**30:
        yield "the engines passed the budget"
    if "another model needs its memory" not in server.log:
        yield "the budget never put a model to sleep, so the run shows nothing about it"


def figures(run, server):
    yield from ([f"Answered: {route}", count] for route, count in sorted(run.answered.items()))
    yield ["Failed, or wrong text", run.failures.total()]
    yield from ([f"Killed: {kind}", count] for kind, count in sorted(run.kills.items()))
    yield ["Wakes", server.log.count("it is awake")]
    yield ["Slowest answer, s", f"{run.slowest:.1f}"]
    yield ["Peak PSS of the engines and the warm parent, GiB", f"{run.peak_of_engines / 2**30:.2f}"]
    yield ["Peak PSS of all processes, GiB", f"{run.peak_of_all / 2**30:.2f}"]


def main():
    options = parse_options()
    prepare_process()
    say("Making the models and asking transformers for their answers, then starting the server")
    weights, port = make_weights(), free_port()
    cases = make_cases(weights)
    models = {name: Model({"model": folder} | EXACT) for name, folder in weights.items()}
    flags = ["--on-demand", "--max-memory", BUDGET_GIB, "--gateway-port", port]
    with Server(models, flags=flags, verbose=False) as server:
        run = Run(server, f"http://127.0.0.1:{port}", cases, options)
        uvloop.run(run.play())
        found = [f"- {each}" for each in violations(run, server)]
        print(
            f"Ten models in {BUDGET_GIB} GiB for {options.minutes:g} min, on {describe_machine()}.",
            markdown_table(["", "Figure"], figures(run, server)),
            "\n".join(["FAIL", *found]) if found else "PASS",
            sep="\n\n",
        )
        if found:
            say(f"The end of the server's log:\n{server.log[-8000:]}")
    return 1 if found else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
