"""Does a million-row job, from Parquet to Parquet, come through five kills unharmed?

    python -m benchmarks.large_job

It runs a tenth of the rows undisturbed, and then all of them while it kills `llm-client`. It prints
the second against the first, and exits 1 if a figure misses its target.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.batch import peak_mib
from benchmarks.common import positive, prepare_process, print_targets, say
from tests.support.runtime import command
from tests.support.server import Server, tiny

KILLS = (0.2, 0.4, 0.6, 0.8, 0.95)  # shares of the job; a late resume has the most to check
_POLL_SECONDS = 0.1


@dataclass
class Job:
    rows: int
    seconds: float = 0  # from the first start to the last exit, restarts included
    peak_mib: float = 0
    waits: list[float] = field(default_factory=list)  # from each start to its first answer
    answered: int = 0  # by the server's count
    results: pa.Table | None = None


def prompts(rows):
    return pa.table({"id": range(rows), "prompt": [str(number) for number in range(rows)]})


def run_job(server, folder, rows, kills):
    source, results = folder / f"in-{rows}.parquet", folder / f"out-{rows}.parquet"
    pq.write_table(prompts(rows), source)
    line = [command("llm-client"), "-u", server.grpc, "--temperature=0", "--max-tokens=1"]
    line += ["--input-prompts", source, "--results-file", results, "--resume"]
    job, before, started = Job(rows), server.status().generated_tokens, time.monotonic()
    for share in kills:
        run_client(server, line, job, kill_at=before + share * rows)
        if results.exists():
            sys.exit(f"the job ended before its kill at {share:.0%}; raise --rows")
    run_client(server, line, job, kill_at=float("inf"))
    job.seconds = time.monotonic() - started
    job.answered = server.status().generated_tokens - before
    job.results = pq.read_table(results)
    return job


def run_client(server, line, job, kill_at):
    """Until the client ends, or the server has given `kill_at` answers of one token."""
    server.assert_idle()
    before, started, wait = server.status().generated_tokens, time.monotonic(), None
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(line, stdout=log, stderr=log) as run:
        try:
            while run.poll() is None:
                job.peak_mib = max(job.peak_mib, peak_mib(run.pid))
                answered = server.status().generated_tokens
                if answered > before:
                    wait = wait or time.monotonic() - started
                if wait and answered >= kill_at:
                    break
                with suppress(subprocess.TimeoutExpired):
                    run.wait(_POLL_SECONDS)
            if run.returncode:
                log.seek(0)
                sys.exit(f"the job failed:\n{log.read()[-2000:]}")
        finally:
            run.kill()
    job.waits.append(wait or time.monotonic() - started)
    seconds, rows = time.monotonic() - started, answered - before
    say(f"{rows:,} rows in {seconds:.1f} s, the first after {job.waits[-1]:.1f} s")


def report(small, large):
    """Print the table, and return whether every target is met."""
    results, expected = large.results, prompts(large.rows)
    once = results.select(expected.column_names).equals(expected)
    once &= results["error"].null_count == large.rows
    texts = zip(small.results["text"].to_pylist(), results["text"].to_pylist(), strict=False)
    alike = sum(one == other for one, other in texts)
    many = f"{large.rows:,} against {small.rows:,} rows"
    per_row = [1000 * job.seconds / job.rows for job in (large, small)]
    met = print_targets(
        (f"Peak MiB, {many}", large.peak_mib, small.peak_mib, "at most", 1.2),
        (f"Milliseconds a row, {many}", *per_row, "at most", 1.1),
        ("Seconds until the slowest resume is answered", max(large.waits[1:]), 3, "at most", 1),
    )
    print(f"\nEach row is there once, in order and with no error: {'yes' if once else 'NO'}.")
    print(f"{alike:,} of the first {small.rows:,} answers equal the undisturbed job's.")
    print(f"The {len(KILLS)} kills had {large.answered - large.rows:,} rows answered twice.")
    return met and once


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=positive(int), default=1_000_000, metavar="N")
    rows = parser.parse_args().rows
    prepare_process()
    with tempfile.TemporaryDirectory() as name, Server({"vllm_model": tiny()}) as server:
        run_job(server, Path(name), min(rows // 20, 2000), ())  # warms the engine
        small = run_job(server, Path(name), rows // 10, ())
        large = run_job(server, Path(name), rows, KILLS)
    return 0 if report(small, large) else 1


if __name__ == "__main__":
    sys.exit(main())
