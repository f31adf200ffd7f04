"""`--expected`, `--estimate`, `--dry-run` and `--repl`, on an engine that says what it is told."""

import json
import os
import pty
import re
import signal

import pytest

from tests.support.waiting import wait_until
from triton_vllm_client import SyncClient

ANSWERS = [("cat", "cat"), ("cat", "dog"), ("dog", " dog "), ("=1+1", "=1+1"), ("dog", "Dog")]


def report(job, name):
    return json.loads((job / f"{name}.job.report.json").read_text())


@pytest.mark.parametrize("name", ["out.txt", "out.csv", "out.jsonl", "out.parquet"])
def test_a_report_covers_every_run_of_a_job(job, name):
    rows = [{"prompt": f"!say={said}", "want": want} for want, said in ANSWERS]
    job.jsonl([*rows, {"prompt": "unscored", "want": ""}, {"want": "cat"}])
    flags = ("--input-prompts=in.jsonl", f"--results-file={name}")
    job.run(*flags, "--limit=2")
    done = job.run(*flags, "--resume", "--expected=Want", status=1)
    [score] = report(job, name)["scores"]
    assert (score["rows"], score["right"], score["failed"]) == (6, 3, 1)
    assert score["interval"] == pytest.approx([0.1876, 0.8124], abs=1e-4)  # as statsmodels has it
    assert {"label": "dog", "rows": 2, "precision": 0.5, "recall": 0.5, "f1": 0.5} in score[
        "labels"
    ]
    assert "want: 50.0% right (3 of 6; 95% interval 18.8% to 81.2%; 1 failed" in done.stdout
    assert "cat was taken for dog in 1 row" in done.stdout
    job.run(*flags, "--overwrite", status=1)
    assert not (job / f"{name}.job.report.json").exists()


def test_a_schemas_fields_are_scored_one_by_one(job):
    fields = {"size": {"type": "integer"}, "sold": {"type": "boolean"}}
    (job / "schema.json").write_text(json.dumps({"type": "object", "properties": fields}))
    row = {"prompt": '!say={"size":2,"sold":true}', "size": "2.0", "gone": "TRUE"}
    job.jsonl([row | {"all": '{"size": 3, "sold": true}'}])
    flags = (
        "--input-prompts=in.jsonl",
        "--json-schema=schema.json",
        "--results-file=o.csv",
        "--resume",
    )
    for named, right in ((["size", "sold=gone"], [1, 1]), (["all"], [0, 1])):
        job.run(*flags, *(f"--expected={each}" for each in named))
        scores = report(job, "o.csv")["scores"]
        assert [(e["field"], e["right"]) for e in scores] == list(zip(fields, right, strict=True))
    assert "--expected size=gone" in job.run(*flags, "--expected=gone", status=1).stderr


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--expected=wnat"], "there is no column 'wnat'; did you mean 'want'"),
        (["--expected=want", "--results-file=-"], "ordinary file"),
        (["--expected=want", "--embed"], "scores labels and texts"),
        (["--compare"], "--compare needs an adapter"),
        (["--labels=a,a"], "--labels has 'a' twice"),
    ],
)
def test_a_job_that_cannot_be_scored_does_not_start(job, flags, named):
    job.jsonl([{"prompt": "a", "want": "b"}])
    assert named in job.run("--input-prompts=in.jsonl", *flags, status=1).stderr
    assert os.listdir(job.path) == ["in.jsonl"]


def test_previews_give_totals_and_write_nothing(job):
    prompts = job.prompts([f"!delay=0.1 word {number}" for number in range(5000)])
    shown = job.run("--dry-run")
    assert (
        shown.stdout.count("--- row") == 3
        and "5,000 rows, 0 would fail; 15,000 prompt" in shown.stderr
    )
    assert job.run("--dry-run", "-v", "--limit=20").stdout.count("--- row") == 20
    said = job.run("--estimate", "--max-tokens=4", "--concurrency=4", "--iterations=2").stdout
    assert said.startswith(
        "10,000 rows would read about 30,000 tokens and generate 40,000, in about"
    )
    assert os.listdir(job.path) == ["prompts.txt"]
    with SyncClient(job.url) as client:
        assert client.map(prompts, dry_run=True).prompt_tokens == 15_000
        guess = client.map(prompts[:50], estimate=True, max_tokens=2)
        assert (guess.rows, guess.completion_tokens, guess.sampled_rows) == (50, 100, 50)


def test_a_chat_in_the_terminal_goes_on_after_ctrl_c(job, batch_server):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    seen = bytearray()

    def await_text(pattern):
        def is_there():
            seen.extend(reader.read() or b"")
            return re.search(pattern, seen.decode(), re.DOTALL)

        wait_until(is_there, pattern)
        seen.clear()

    with (
        open(ours, "rb", buffering=0) as reader,
        job.start("--repl", stdin=theirs, stdout=theirs, stderr=theirs) as process,
    ):
        await_text("> $")
        os.write(ours, b"!delay=0.2 !say=" + b"on and " * 400 + b"\n")
        await_text(r"\non and")
        process.send_signal(signal.SIGINT)
        await_text("> $")
        batch_server.assert_idle()
        os.write(ours, b"/clear\n!say=Hello\n")
        await_text(r"\nHello\s+> $")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    os.close(theirs)
