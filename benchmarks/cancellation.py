"""How often careless clients crash or wedge Triton, for each setting of the cancellation recipe.

Each run gives a fresh server, on the scripted engine, a storm of gRPC cancels, gRPC deadlines and
killed clients. It passes if the same Triton then streams a right answer and holds nothing.
"""

import argparse
import asyncio
import collections
import itertools
import random
import sys
import time
from pathlib import Path

import httpx

from benchmarks import careless
from benchmarks.common import describe_machine, markdown_table, positive, prepare_process, say
from tests.support import scripted_engine
from tests.support.plain import PlainClient
from tests.support.processes import is_alive
from tests.support.server import Server, scripted

_PATIENCE = 20
_WITH_DATA = "with-data"
_PROMPT = "Are you there?"


async def storm(server, flag_delay, options, seed):
    """Returns the number of streams that were abandoned."""
    dice = random.Random(seed)
    triton, end = server.triton(), time.monotonic() + options.seconds

    async def kill_one_after_another():
        streams = 0
        while time.monotonic() < end and is_alive(triton):
            streams += await careless.run_and_kill(
                server.grpc,
                callers=options.callers,
                seconds=dice.uniform(0.5, 3),
                seed=dice.random(),
                prompt="Hello !delay=0.002",
                flag_delay=flag_delay,
            )
        return streams

    return sum(await asyncio.gather(*(kill_one_after_another() for _ in range(options.processes))))


async def answers_rightly(server):
    try:
        async with asyncio.timeout(_PATIENCE), PlainClient(server.grpc) as client:
            sampling = {"max_tokens": 5}
            call = await client.ask(text_input=_PROMPT, stream=True, sampling_parameters=sampling)
    except TimeoutError:
        return False
    return call.text == scripted_engine.answer(_PROMPT, 5)


def becomes_idle(server):
    try:
        server.assert_idle(timeout=_PATIENCE)
    except (AssertionError, httpx.HTTPError):
        return False
    return True


def trial(delay, is_pinned, options, seed):
    model = scripted(pin_triton_threads=is_pinned)
    if delay == _WITH_DATA:
        model.model_py += Path(__file__).with_name("unprotected.py").read_text()
    else:
        model.settings["final_flag_delay"] = delay
    with Server({"vllm_model": model}) as server:
        originals = [server.triton(), server.stub()]
        streams = asyncio.run(storm(server, 0 if delay == _WITH_DATA else delay, options, seed))
        answers = asyncio.run(answers_rightly(server))
        is_idle = answers and becomes_idle(server)
        if server.crashes() or server.restarts() or not all(map(is_alive, originals)):
            outcome = "wedged" if any("probe" in why for why in server.restarts()) else "crashed"
        else:
            outcome = "survived" if is_idle else "leaked" if answers else "wedged"
        server.kill()
    return outcome, streams


def delay_in_seconds(text):
    return text if text == _WITH_DATA else float(text) and positive(float)(text)


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.cancellation",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, count = parser.add_argument, positive(int)
    add(
        "--delays",
        nargs="+",
        type=delay_in_seconds,
        default=[_WITH_DATA, 0, 0.025],
        help=f"final_flag_delay, or {_WITH_DATA} for a FINAL flag that has no message of its own",
    )
    add("--pin", nargs="+", choices=["on", "off"], default=["on", "off"], help="pin_triton_threads")
    add("--repeats", type=count, default=6, help="runs of each setting")
    add("--seconds", type=positive(float), default=12, help="the length of a storm")
    add("--processes", type=count, default=1, help="careless processes at once")
    add("--callers", type=count, default=4, help="streams at once in each process")
    return parser.parse_args()


def main():
    options = parse_options()
    prepare_process()
    settings = list(itertools.product(options.delays, options.pin))
    tallies = {setting: collections.Counter() for setting in settings}
    for repeat, (delay, pin) in itertools.product(range(options.repeats), settings):
        outcome, streams = trial(delay, pin == "on", options, seed=repeat)
        tallies[delay, pin].update({outcome: 1, "streams": streams})
        say(f"round {repeat + 1}, delay {delay}, pinning {pin}: {outcome}, {streams:,} streams")
    counted = ["survived", "crashed", "wedged", "leaked", "streams"]
    header = ["`final_flag_delay`", "`pin_triton_threads`", *map(str.capitalize, counted)]
    rows = [
        [str(delay), pin, *(f"{tally[name]:,}" for name in counted)]
        for (delay, pin), tally in tallies.items()
    ]
    print(f"Storms of {options.seconds:g} s, {options.repeats} a setting, on {describe_machine()}.")
    print(f"\n{markdown_table(header, rows)}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
