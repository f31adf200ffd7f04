"""What the command makes of the SDK's retries, and of the errors that outlast them."""

import pytest

from tests.support.scripted_engine import answer
from tests.unit.batch.support import MockStream
from triton_vllm_client import (
    Chunk,
    PermissionDeniedError,
    ResourceExhaustedError,
    RetryReport,
    UnavailableError,
)

OUT = ("--results-file=out.jsonl", "--concurrency=1", "--resume")


def test_each_outage_is_told_once_and_overload_only_the_first_time(job, client):
    async def trouble():
        for error, outage in [(ResourceExhaustedError("full"), False), (gone, True)] * 2:
            client.options["on_retry"](RetryReport("0", error, outage, 0, False, False))

    gone = UnavailableError("gone")
    job.prompts("ab")
    client.script = {"a": trouble, "b": trouble}
    told = [line for line in job.run(*OUT, "--max-wait=7").stderr.split("\n") if "server" in line]
    assert [line.partition(" after")[0] for line in told] == [
        "The server is overloaded (full). Slowing down.",
        *["The server is not serving (gone). Waiting up to 7 s.", "The server is back"] * 2,
    ]
    assert client.options["retry"].max_wait == 7


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (UnavailableError("gone"), "(see --max-wait): gone"),
        (ResourceExhaustedError("full"), "(see --max-wait): full"),
        (PermissionDeniedError("who?"), "refused the credentials: who?"),
    ],
)
def test_a_server_at_fault_stops_the_job_and_fails_no_row(job, client, error, message):
    async def fail():
        raise error

    job.prompts("abc")
    client.script = {"b": fail}
    told = job.run(*OUT, status=1).stderr
    assert message in told and "1 of 3 rows saved, 0 failed" in told
    client.script = {}
    job.run(*OUT)
    assert [row["text"] for row in job.rows()] == [answer(prompt, 100) for prompt in "abc"]


def test_a_live_answer_that_starts_over_says_so(job, client, monkeypatch):
    async def chunks(_):
        yield Chunk(0, "half", [])
        client.options["on_retry"](RetryReport("0", UnavailableError("x"), False, 1, False, True))
        yield Chunk(0, "whole", [])

    monkeypatch.setattr(MockStream, "__aiter__", chunks)
    done = job.run("--prompt=a", "-s")
    assert done.stdout == "half\nwhole\n" and "broke off" in done.stderr
