"""Sends one case from a process of its own, so that a large body delays no measurement."""

import asyncio
import contextlib
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import aiohttp

from benchmarks.common import prepare_process
from benchmarks.fairness.caller import JOB_CONCURRENCY, ROW_TOKENS, Caller, encode, row
from benchmarks.fairness.cases import CASES
from benchmarks.fairness.sides import LARGE_CALLER
from benchmarks.serving.child import Child
from tests.support.runtime import command
from triton_vllm_client import Client, TritonVLLMError

_JOB_ROWS = 3000


class Sender(Child):
    """Ready to send once it is made. Leaving its block hangs up."""

    def __init__(self, case, side):
        line = [sys.executable, "-m", __name__, case, side.url, side.grpc or ""]
        super().__init__(
            f"the sender of {case}", line, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._read_line()

    def send(self):
        print(file=self.popen.stdin, flush=True)

    async def outcome(self, limit):
        for _ in range(round(limit * 20)):
            if self.popen.poll() is not None:
                return self._read_line()
            await asyncio.sleep(0.05)
        return "hung up"

    def _read_line(self):
        if not (line := self.popen.stdout.readline()):
            raise self.failure("failed")
        return line.strip()


@contextlib.contextmanager
def job_line(grpc, rows):
    """`llm-client` with its defaults, but for answers that always run to their full length."""
    with tempfile.TemporaryDirectory() as folder:
        prompts, results = Path(folder, "prompts.txt"), Path(folder, "results.txt")
        prompts.write_text("\n".join(map(row, range(rows))))
        sampling = json.dumps({"ignore_eos": True, "max_tokens": ROW_TOKENS})
        files = ["--input-prompts", prompts, "--results-file", results, "--overwrite"]
        yield [command("llm-client"), "-u", grpc, *files, "--sampling-parameters", sampling]


async def post(caller, path, data):
    """Reads the reply without parsing it, and returns its status."""
    async with caller.session.post(path, data=io.BytesIO(data)) as reply:
        async for _ in reply.content.iter_any():
            pass
        return reply.status


async def _send(case, url, grpc):
    body = case.body()
    data = encode(body)
    input("ready\n")
    if case.way == "job" and grpc:
        with job_line(grpc, _JOB_ROWS) as line, Child("llm-client", line) as job:
            return f"exit status {job.popen.wait()}"
    if case.way == "sdk" and grpc:
        async with Client(grpc) as client:
            await client.generate(body.pop("messages"), sampling=body)
            return "answered"
    async with Caller(url, LARGE_CALLER) as caller:
        if case.way == "job":
            await caller.keep_open(JOB_CONCURRENCY, _JOB_ROWS)
            return "answered"
        if case.way == "unread":
            replies = [await caller.session.post(case.path, data=data) for _ in range(2)]
            if all(reply.ok for reply in replies):
                await asyncio.Event().wait()
            return f"HTTP {max(reply.status for reply in replies)}"
        return f"HTTP {await post(caller, case.path, data)}"


def main(case, url, grpc):
    prepare_process()
    try:
        print(asyncio.run(_send(CASES[case], url, grpc)))
    except (TritonVLLMError, aiohttp.ClientError) as error:
        print(getattr(error, "code", type(error).__name__))


if __name__ == "__main__":
    main(*sys.argv[1:])
