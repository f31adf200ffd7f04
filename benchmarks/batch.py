"""Does llm-client's memory stay flat, its time grow linearly, and the server stay busy?

    python -m benchmarks.batch

It starts its own servers, prints ratios, and exits 1 if one misses its target.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import uvloop

from benchmarks.common import positive, prepare_process, print_targets, say
from tests.support.runtime import command
from tests.support.server import Server, scripted, tiny
from triton_vllm_client import Client

CONCURRENCY = 512  # llm-client's default
SHORT_TOKENS, LONG_TOKENS = 4, 64
NOTE = "A column that is carried into the results, so that a row is about a kilobyte. " * 10


@dataclass
class Run:
    seconds: float
    peak_mib: float
    tokens_per_second: float


def prompt(number):
    return f"Row {number}:"


def sampling(tokens):
    return {"temperature": 0.1, "top_p": 0.95, "max_tokens": tokens}


def client_line(server, folder, rows, tokens, first_prompt=None):
    with (folder / "in.jsonl").open("w") as file:
        for number in range(rows):
            text = first_prompt if first_prompt and not number else prompt(number)
            print(json.dumps({"prompt": text, "note": NOTE}), file=file)
    files = ["--input-prompts", folder / "in.jsonl", "--results-file", folder / "out.jsonl"]
    files.append("--overwrite")
    settings = ["--sampling-parameters", json.dumps(sampling(tokens))]
    return [command("llm-client"), "-u", server.grpc, *files, *settings]


async def bare_load(url, rows, tokens, streams):
    """The least that any client could do: no file, no record, no display."""
    numbers = iter(range(rows))

    async def work():
        for number in numbers:
            if streams:
                async for _ in client.stream(prompt(number), sampling=sampling(tokens)):
                    pass
            else:
                await client.generate(prompt(number), sampling=sampling(tokens))

    async with Client(url) as client:
        await asyncio.gather(*(work() for _ in range(CONCURRENCY)))


def measure(server, line, tokens, stop_when_generated=False):
    """The rate is the server's own count over the middle 80% of the job's `tokens`."""
    before, started = server.status().generated_tokens, time.monotonic()
    middle, peak = [], 0.0
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(line, stdout=log, stderr=log) as job:
        try:
            while job.poll() is None:
                peak = max(peak, peak_mib(job.pid))
                generated = server.status().generated_tokens - before
                if 0.1 * tokens <= generated <= 0.9 * tokens:
                    middle.append((time.monotonic(), generated))
                if stop_when_generated and generated >= tokens:
                    break
                with suppress(subprocess.TimeoutExpired):
                    job.wait(0.2)
            seconds = time.monotonic() - started
        finally:
            job.terminate()
        log.seek(0)
        if job.returncode:
            sys.exit(f"the job failed:\n{log.read()[-2000:]}")
    server.assert_idle()
    if len(middle) < 2:
        return Run(seconds, peak, 0)
    (first_time, first), (last_time, last) = middle[0], middle[-1]
    return Run(seconds, peak, (last - first) / (last_time - first_time))


def peak_mib(pid):
    """Not `ru_maxrss`, which a child inherits from its parent."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), 0)


def growth(server, folder, sizes, slow_first_row=False):
    runs = []
    for rows in sizes:
        say(f"{rows:,} rows" + (" behind one that never ends" if slow_first_row else ""))
        first = "!delay=3600" if slow_first_row else None
        line = client_line(server, folder, rows, SHORT_TOKENS, first)
        runs.append(measure(server, line, (rows - slow_first_row) * SHORT_TOKENS, slow_first_row))
    return runs


def busyness(server, folder, rows, turns):
    client = client_line(server, folder, rows, LONG_TOKENS)
    bare = [sys.executable, "-m", "benchmarks.batch", "--load", server.grpc, f"--busy-rows={rows}"]
    lines = {"bare": bare, "llm-client": client}
    lines |= {f"{name} -s": [*line, "-s"] for name, line in lines.items()}
    best = dict.fromkeys(lines, 0.0)
    for _ in range(turns):
        for name, line in lines.items():
            rate = measure(server, line, rows * LONG_TOKENS).tokens_per_second
            say(f"{name}: {rate:,.0f} tokens/s")
            best[name] = max(best[name], rate)
    if not all(best.values()):
        sys.exit("the jobs were too short to time; raise --busy-rows")
    return best


def report(sizes, plain, stuck, best):
    """Print the table, and return whether every target is met."""
    many = f"{sizes[1]:,} against {sizes[0]:,} rows"
    per_row = [1000 * run.seconds / rows for run, rows in zip(plain, sizes, strict=True)]
    figures = [
        (f"Peak MiB, {many}", plain[1].peak_mib, plain[0].peak_mib, "at most", 1.2),
        ("The same behind one slow row", stuck[1].peak_mib, stuck[0].peak_mib, "at most", 1.2),
        (f"Milliseconds a row, {many}", per_row[1], per_row[0], "at most", 1.2),
        *(
            (f"Tokens/s, `{name}` against a bare load", best[name], best[bare], "at least", 0.9)
            for name, bare in (("llm-client", "bare"), ("llm-client -s", "bare -s"))
        ),
    ]
    return print_targets(*figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    count = {"type": positive(int), "metavar": "N"}
    parser.add_argument(
        "--rows", default=5000, help="the small job; the large is 10 times", **count
    )
    parser.add_argument("--busy-rows", default=2048, help="rows in each throughput run", **count)
    parser.add_argument("--turns", default=3, help="each contender keeps its best", **count)
    parser.add_argument("--load", help=argparse.SUPPRESS)
    parser.add_argument("-s", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.load:
        return uvloop.run(bare_load(args.load, args.busy_rows, LONG_TOKENS, args.s))
    prepare_process()
    sizes = (args.rows, 10 * args.rows)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Server({"vllm_model": scripted()}) as server:
            stuck = growth(server, folder, sizes, slow_first_row=True)
        with Server({"vllm_model": tiny()}) as server:
            best = busyness(server, folder, args.busy_rows, args.turns)
            plain = growth(server, folder, sizes)
    return 0 if report(sizes, plain, stuck, best) else 1


if __name__ == "__main__":
    sys.exit(main())
