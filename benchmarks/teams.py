"""What do keys and usage cost the gateway, and is its Batch API as fast and flat as llm-client?

    python -m benchmarks.teams

It starts its own servers, prints ratios, and exits 1 if one misses its target.
"""

import argparse
import json
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import uvloop

from benchmarks.batch import NOTE, client_line, measure, peak_mib, prompt, sampling
from benchmarks.common import describe_machine, markdown_table, positive, prepare_process, say
from benchmarks.serving.clients.http import Generator
from benchmarks.serving.load import Cell
from tests.gateway.process import Gateway
from tests.support.keys import add_key, bearer
from tests.support.runtime import ROOT, command
from tests.support.server import Server, tiny

STREAMS = 256
SHORT_TOKENS, LONG_TOKENS = 4, 64
LIMITS = ("--requests-per-minute=1000000", "--tokens-per-minute=1000000000")  # checked, not met


@contextmanager
def keyed_gateway(server):
    with tempfile.TemporaryDirectory() as folder:
        key = add_key(database := Path(folder, "gateway.db"), "benchmark", *LIMITS)
        with Gateway(server.grpc, "--database", database) as gateway:
            gateway.key = key
            yield gateway


def write_batch(file, url, rows, tokens):
    with file.open("w") as lines:
        for number in range(rows):
            body = {"model": "vllm_model", "prompt": prompt(number), **sampling(tokens)}
            line = {"custom_id": str(number), "method": "POST", "url": url, "body": body}
            print(json.dumps(line | {"note": NOTE}), file=lines)
    return file


def run_batch(url, key, path):
    """From the upload to the last byte of the results."""
    with httpx.Client(base_url=f"{url}/v1", headers=bearer(key), trust_env=False) as http:
        with open(path, "rb") as file:
            endpoint = json.loads(file.readline())["url"]
            stored = http.post("/files", data={"purpose": "batch"}, files={"file": file}).json()
        batch = http.post("/batches", json={"input_file_id": stored["id"], "endpoint": endpoint})
        while (batch := batch.json())["status"] in ("validating", "in_progress", "finalizing"):
            time.sleep(0.5)
            batch = http.get(f"/batches/{batch['id']}")
        assert batch["status"] == "completed" and not batch["error_file_id"], batch
        with http.stream("GET", f"/files/{batch['output_file_id']}/content") as reply:
            assert sum(1 for _ in reply.iter_lines()) == batch["request_counts"]["total"]


def time_load(gateway, key, cell):
    """Tokens a second, and the gateway's own milliseconds of CPU a request."""
    generator = Generator(gateway.http.base_url.port, "vllm_model", key=key)
    process = gateway.process
    before = sum(psutil.Process(process.pid).cpu_times()[:2])
    seconds = uvloop.run(generator.run(cell))["seconds"]
    cpu = sum(psutil.Process(process.pid).cpu_times()[:2]) - before
    return cell.requests * cell.max_tokens / seconds, 1000 * cpu / cell.requests


def keys(server, folder, args):
    script = folder / "unmetered"
    script.write_text(
        f'#!/bin/sh\ncd "{ROOT}"; exec "{sys.executable}" -m benchmarks.unmetered "$@"'
    )
    script.chmod(0o700)
    with keyed_gateway(server) as keyed, Gateway(server.grpc, command=lambda _: script) as bare:
        for tokens, requests in ((LONG_TOKENS, args.rows // 4), (SHORT_TOKENS, args.rows // 2)):
            cell, runs = Cell(STREAMS, True, requests, tokens), {keyed: [], bare: []}
            for turn in range(2 * args.turns):
                for gateway in (bare, keyed) if turn % 2 else (keyed, bare):
                    runs[gateway].append(time_load(gateway, keyed.key, cell))
                say(f"{tokens} tokens: {runs[keyed][-1][0]:,.0f} against {runs[bare][-1][0]:,.0f}")
            rates = (max(rate for rate, _ in each) for each in runs.values())
            costs = (min(cost for _, cost in each) for each in runs.values())
            yield f"Tokens/s in {tokens}-token streams, keys and usage on and off", *rates, 0.95
            yield "The gateway's milliseconds of CPU for each", *costs, None


def batches(server, folder, args):
    completions, generate = (
        write_batch(folder / f"{place}.jsonl", url, args.rows, LONG_TOKENS)
        for place, url in enumerate(("/v1/completions", "/generate"))
    )
    same_file = ["--input-prompts", completions, "--results-file", folder / "answers.jsonl"]
    same_file.append("--overwrite")
    with keyed_gateway(server) as gateway:
        submit = [sys.executable, "-m", "benchmarks.teams", "--submit", gateway.url, gateway.key]
        lines = {
            "a `/v1/completions` batch": [*submit, completions],
            "`llm-client` on that file": [command("llm-client"), "-u", server.grpc, *same_file],
            "a `/generate` batch": [*submit, generate],
            "`llm-client` on bare prompts": client_line(server, folder, args.rows, LONG_TOKENS),
        }
        best = dict.fromkeys(lines, 0.0)
        for _ in range(args.turns):
            for name, line in lines.items():
                rate = measure(server, line, args.rows * LONG_TOKENS).tokens_per_second
                say(f"{name}: {rate:,.0f} tokens/s")
                best[name] = max(best[name], rate)
    if not all(best.values()):
        sys.exit("the jobs were too short to time; raise --rows")
    relayed, client_relayed, native, client_native = best
    for one, other in (
        (relayed, client_relayed),
        (native, client_native),
        (relayed, client_native),
    ):
        yield f"Tokens/s, {one} against {other}", best[one], best[other], 0.9


def memory(server, folder, args):
    sizes, peaks = (args.lines, args.lines // 10), []
    for lines in sizes:
        say(f"{lines:,} lines")
        with keyed_gateway(server) as gateway:
            file = write_batch(folder / "lines.jsonl", "/v1/completions", lines, 1)
            run_batch(gateway.url, gateway.key, file)
            peaks.append(peak_mib(gateway.process.pid))
    yield f"The gateway's peak MiB, {sizes[0]:,} against {sizes[1]:,} lines", *peaks, 1.2


def report(figures):
    """Print the table, and return whether every target is met. One above 1 is a ceiling."""
    table, all_met = [], True
    for name, value, base, target in figures:
        verdict = ""
        if target:
            met = value / base <= target if target > 1 else value / base >= target
            all_met &= met
            verdict = f"at {'most' if target > 1 else 'least'} {target}" + " (missed)" * (not met)
        table.append((name, f"{value:,.5g}", f"{base:,.5g}", f"{value / base:.2f}", verdict))
    print(markdown_table(("Figure", "Measured", "Against", "Ratio", "Target"), table))
    print(f"\n{describe_machine()}")
    return all_met


def main():
    parts = {each.__name__: each for each in (keys, batches, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    count = {"type": positive(int), "metavar": "N"}
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rows", default=2048, help="of each timed batch", **count)
    parser.add_argument("--lines", default=50_000, help="of the large batch", **count)
    parser.add_argument("--turns", default=3, help="each contender keeps its best", **count)
    parser.add_argument("--submit", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.submit:
        return run_batch(*args.submit)
    prepare_process()
    with tempfile.TemporaryDirectory() as folder, Server({"vllm_model": tiny()}) as server:
        figures = [row for name in args.only for row in parts[name](server, Path(folder), args)]
    return 0 if report(figures) else 1


if __name__ == "__main__":
    sys.exit(main())
