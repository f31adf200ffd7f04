"""Mixed load, bad input, cancels and kills against the one-layer model under llm-server.

Exits with 1 unless every request gets exactly one ending and only its own text (by transformers),
no stream on the OpenAI and Anthropic routes sees a kill, only the flooding caller is refused,
the server holds nothing afterwards, nothing restarts unasked, and memory levels off.
"""

import argparse
import sys
import time

import httpx
import uvloop

from benchmarks.common import describe_machine, markdown_table, positive, prepare_process, say
from benchmarks.soak.ledger import ADAPTERS, ANSWERED, Ledger, make_cases
from benchmarks.soak.memory import is_level
from benchmarks.soak.rude_load import FLOOD, OVERLOADED, queue_limit
from benchmarks.soak.run import Soak
from tests.support.endpoints import free_port
from tests.support.reference import Reference
from tests.support.server import Server, tiny


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.soak",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--seconds", type=positive(float), default=600, help="slow recoveries add to it")
    add("--callers", type=positive(int), default=32, help="callers at once")
    add(
        "--kills",
        nargs="*",
        choices=["engine", "front-end", "stub", "triton"],
        default=["triton", "engine", "stub", "triton", "front-end", "engine"],
        help="what to kill, in this order, during the first 45%% of the time",
    )
    add("--seed", type=int, default=0, help="for the choice of requests")
    return parser.parse_args()


def audit(soak):
    """The checks that need the load to be over."""
    server, ledger = soak.server, soak.ledger
    try:
        server.assert_idle()
    except (AssertionError, httpx.HTTPError) as error:
        ledger.violate("the server still holds requests", str(error))
    planned = sum(victim in ("stub", "triton") for victim, _ in soak.recoveries)
    if len(server.restarts()) != planned:
        ledger.violate(f"restarts other than the {planned} planned", str(server.restarts()))
    if not any(endings[ANSWERED] for endings in ledger.ended.values()):
        ledger.violate("no request was answered")
    if not ledger.ended[FLOOD][OVERLOADED]:
        ledger.violate("the flood never filled the queue")
    if soak.recoveries and not ledger.caught_midway:
        ledger.violate("no kill met an OpenAI stream midway, so none has shown its hand-over")
    for name, thirds in soak.memory.thirds().items():
        if not is_level(thirds):
            ledger.violate(f"memory still grows: {name}", str(thirds))


def print_figures(soak, seconds):
    ledger = soak.ledger
    endings = sorted({ending for counts in ledger.ended.values() for ending in counts})
    requests = [
        [kind, f"{sent:,}", *(f"{ledger.ended[kind][ending]:,}" for ending in endings)]
        for kind, sent in sorted(ledger.sent.items())
    ]
    memory = [
        [name, *(f"{size:,.1f}" for size in thirds), "yes" if is_level(thirds) else "**no**"]
        for name, thirds in soak.memory.thirds().items()
    ]
    recoveries = [[victim, f"{time:.1f}"] for victim, time in soak.recoveries]
    violations = [f"- {what} ({count:,})" for what, count in ledger.violations.items()]
    print(
        f"{ledger.sent.total():,} requests and {soak.killed_clients} killed clients in "
        f"{seconds:.0f} s, on {describe_machine()}.",
        markdown_table(["Requests", "Sent", *endings], requests),
        markdown_table(["Killed", "Seconds until serving"], recoveries),
        markdown_table(["Streams that a kill met midway", "Count"], ledger.caught_midway.items()),
        markdown_table(["MiB after the kills", "First third", "Second", "Last", "Level"], memory),
        "\n".join(["FAIL", *violations]) if violations else "PASS",
        sep="\n\n",
    )


def main():
    options = parse_options()
    prepare_process()
    say("Asking transformers for the answers, then starting the server")
    with Reference() as reference:
        cases, chats = make_cases(reference), make_cases(reference, as_chats=True)
    port, ledger = free_port(), Ledger()
    # The KV cache's pages count as growth when first used, so it is small enough to fill early.
    model = tiny(ADAPTERS, max_loras=len(ADAPTERS), kv_cache_memory_bytes=16 << 20)
    model.settings["max_num_queued_reqs"] = queue_limit(options.callers)
    # One engine thread leaves a core for the serving layer, which is what the soak is to strain.
    env = {"OMP_NUM_THREADS": "1"}
    # With these waits even a stream that arrives during an outage must be answered.
    flags = ["--gateway-port", port, "--gateway-args=--max-wait 240 --resume-wait 240"]
    with Server({"vllm_model": model}, flags=flags, env=env) as server:
        soak = Soak(server, f"http://127.0.0.1:{port}", ledger, cases, chats, options)
        began = time.monotonic()
        uvloop.run(soak.run())
        audit(soak)
        print_figures(soak, time.monotonic() - began)
        if ledger.violations:
            say(f"The end of the server's log:\n{server.log[-4000:]}")
    return 1 if ledger.violations else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
