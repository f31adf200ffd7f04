"""However a job stops, it ends with every row exactly once."""

import asyncio
import json
import resource
import shutil
import signal
from pathlib import Path

import pytest

from tests.batch.support import FAIL, SEPARATOR
from tests.support.scripted_engine import answer
from tests.unit.batch.support import kill_at_every_point, send

OUT = ("--results-file=out.jsonl", "--max-tokens=2")
FORMATS = ["out.txt", "out.jsonl", "out.csv"]
RELEASED_JOBS = Path(__file__).with_name("format_1")  # as 97fca4e left them


def reference(job, name, *flags):
    job.run(f"--results-file=whole.{name}", *flags)
    return (job / f"whole.{name}").read_bytes()


@pytest.mark.parametrize(
    ("name", "how"), [*zip(FORMATS, [signal.SIGHUP, signal.SIGINT, signal.SIGTERM], strict=True)]
)
def test_an_interrupted_job_resumes_to_the_same_bytes(job, client, name, how):
    # Each answer holds the text format's separator, so the results cannot be parsed back.
    prompts = [f"{n} !say=a{SEPARATOR}b" for n in range(50)]
    job.jsonl({"prompt": prompt} for prompt in prompts)
    flags = ("--input-prompts=in.jsonl", "--resume", "--concurrency=1")
    client.script = {prompts[20]: send(how)}
    done = job.run(*flags, "--results-file", name, status=128 + how)
    assert done.stdout == FAIL and "--resume" in done.stderr
    client.script = {}
    assert "20 rows to keep and 30 to do" in job.run(*flags, "--results-file", name).stderr
    assert (job / name).read_bytes() == reference(job, name, *flags)


@pytest.mark.parametrize("name", FORMATS)
def test_a_torn_last_row_is_redone_and_no_other(job, name):
    job.prompts("abc")
    job.run("--results-file", name)
    whole = (job / name).read_bytes()
    for damaged, left in ((whole[:-30], 1), (whole + b'{"id": 3, "pro', 0)):
        (job / name).write_bytes(damaged)
        assert f"and {left} to do" in job.run("--results-file", name, "--resume").stderr
        assert (job / name).read_bytes() == whole


@pytest.mark.parametrize(("limit", "concurrency"), [(30_000, 8), (600_000, 1), (5_000_000, 8)])
def test_a_full_disk_loses_no_finished_row(job, limit, concurrency):
    """The limit on a file's size strikes the journal or the results, by how large it is."""
    job.prompts(f"{n} !pad=20000" for n in range(200))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        done = job.run(*OUT, "--concurrency", concurrency, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "free space" in done.stderr
    kept = (job / "out.jsonl").read_bytes()
    assert kept == b"" or kept.endswith(b"\n")
    job.run(*OUT, "--resume")
    assert (job / "out.jsonl").read_bytes().startswith(kept)
    assert [row["text"] for row in job.rows()] == [answer(f"{n} !pad=20000", 2) for n in range(200)]


def test_resume_says_what_changed_and_touches_nothing(job):
    job.prompts("abc")
    job.run(*OUT)
    before = (job / "out.jsonl").read_bytes()
    refusal = job.run(*OUT, "--resume", "--top-p=0.5", "--chat", "-l", "gamma", status=1).stderr
    for change in ("top_p was 0.95 and is now 0.5", "--chat was not set", "--lora-name"):
        assert change in refusal
    for prompts, change in (("abx", "the input changed"), ("abcd", "had 3 rows and now has 4")):
        job.prompts(prompts)
        assert change in job.run(*OUT, "--resume", status=1).stderr
    assert (job / "out.jsonl").read_bytes() == before


def test_resume_allows_what_does_not_shape_answers(job):
    job.prompts("abcd")
    job.run(*OUT, "--limit=2")
    (job / "moved.txt").write_text("a\r\n\r\nb\r\nc\r\nd", encoding="utf-16")
    elsewhere = ("--input-prompts=moved.txt", "--url=other:1")
    done = job.run(*OUT, "--resume", *elsewhere, "--concurrency=1", "-s")
    assert "2 rows to keep and 2 to do" in done.stderr
    assert [row["text"] for row in job.rows()] == [answer(prompt, 2) for prompt in "abcd"]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("out.jsonl", lambda data: data.replace(b'"a"', b'"A"'), "was changed at row 1"),
        ("out.jsonl.job.json", lambda data: data.replace(b'n": 1', b'n": 2', 1), "version 2"),
        ("out.jsonl.job.json", lambda data: data.replace(b"scripted", b"other"), "was other"),
        ("out.jsonl.job.json", lambda data: data[:40], "damaged"),
        ("out.jsonl.job.json", None, "has no .job.json"),
        ("out.jsonl.job.db", lambda data: b"x" * len(data), "damaged"),
        ("out.jsonl.job.db", lambda data: b"", "missing"),
    ],
)
def test_results_that_cannot_be_trusted_are_left_alone(job, name, damage, message):
    job.prompts("abc")
    job.run(*OUT, "--limit=2")
    if damage:
        (job / name).write_bytes(damage((job / name).read_bytes()))
    else:
        (job / name).unlink()
    before = (job / "out.jsonl").read_bytes()
    assert message in job.run(*OUT, "--resume", status=1).stderr
    assert (job / "out.jsonl").read_bytes() == before


def test_deleted_results_start_afresh_whatever_the_record_says(job):
    job.prompts("ab")
    job.run(*OUT)
    (job / "out.jsonl").unlink()
    job.run(*OUT, "--resume", "--max-tokens=3")
    assert [row["text"] for row in job.rows()] == [answer(prompt, 3) for prompt in "ab"]


def fail_the_middle_row(job, name):
    (job / "schema.json").write_text('{"type": "array"}')
    job.prompts(["!say=[]", "!say=[ 1, 2 ]", "!say=[3]"])
    job.run(
        "--results-file",
        name,
        "--json-schema=schema.json",
        "--max-tokens=2",
        "-l",
        "gamma",
        status=1,
    )
    return (job / name).read_bytes()


@pytest.mark.parametrize("name", FORMATS)
def test_retry_redoes_failed_rows_alone_and_replaces_the_file(job, name):
    (job / name).symlink_to("real")
    before = fail_the_middle_row(job, name)
    (job / name).chmod(0o640)
    with (job / name).open("rb") as reader:
        done = job.run("--results-file", name, "--retry-failed", "--max-tokens=9")
        assert reader.read() == before
    assert "2 rows to keep and 1 to do" in done.stderr
    assert (job / name).is_symlink() and (job / name).stat().st_mode & 0o777 == 0o640
    assert (job / name).read_bytes() == reference(job, name, "--json-schema=schema.json")
    [retry] = json.loads((job / "real.job.json").read_text())["retries"]
    assert retry["settings"]["lora_name"] == ["gamma"]


def test_retry_takes_a_mended_row_but_no_other_change(job):
    flags = ("--input-prompts=in.jsonl", *OUT)
    job.jsonl(['"a"', "{broken"])
    job.run(*flags, status=1)
    job.jsonl(['"A"', '"b"'])
    assert "line 1, whose row did not fail" in job.run(*flags, "--retry-failed", status=1).stderr
    job.jsonl(['"a"', '"b"'])
    assert "--offset was 0" in job.run(*flags, "--retry-failed", "--offset=1", status=1).stderr
    job.run(*flags, "--retry-failed")
    assert [row["text"] for row in job.rows()] == [answer(prompt, 2) for prompt in "ab"]


def test_a_job_that_the_release_left_killed_is_resumed(job, client):
    shutil.copytree(RELEASED_JOBS / "killed", job.path, dirs_exist_ok=True)
    flags = ("--input-prompts=in.csv", "--max-tokens=2", "-l", "gamma")
    job.run(*flags, "--results-file=out.csv", "--resume")
    assert [prompt for prompt, _ in client.calls] == ["!delay=600"]
    assert (job / "out.csv").read_bytes() == reference(job, "out.csv", *flags)


def test_a_job_that_the_release_retried_is_retried_again(job, client):
    shutil.copytree(RELEASED_JOBS / "retried", job.path, dirs_exist_ok=True)
    flags = ("--input-prompts=in.jsonl", "--results-file=out.json")
    job.run(*flags, "--retry-failed", "--max-tokens=9")
    [(prompt, options)] = client.calls
    assert options["sampling"]["structured_outputs"] == {"json": {"type": "array"}}
    entries = (job / "out.json").read_text().split(SEPARATOR)
    assert entries == ["!say=[][]", "!say=[ 1 ][ 1 ]", prompt + "[ 1, 2, 3 ]", ""]


def test_a_kill_at_any_point_of_a_job_is_resumed(job, client):
    job.prompts("abc")
    client.script = {"a": lambda: asyncio.sleep(0.001)}  # so rows finish out of order
    whole = reference(job, "out.csv", "--max-tokens=2")
    pairs = kill_at_every_point(job, "out.csv", "--max-tokens=2", "--resume")
    assert {ended for _, ended in pairs} == {whole}


def test_a_kill_at_any_point_of_a_retry_leaves_the_old_file_or_the_new(job):
    old = fail_the_middle_row(job, "out.txt")
    new = reference(job, "out.txt")
    pairs = kill_at_every_point(job, "out.txt", "--retry-failed", "--max-tokens=9")
    assert {left for left, _ in pairs} == {old, new}
    assert {ended for _, ended in pairs} == {new}


@pytest.mark.parametrize(("first", "then"), [([], ["--interactive"]), (["--interactive"], [])])
def test_a_job_is_background_work_unless_this_run_says_otherwise(job, client, first, then):
    job.jsonl({"prompt": prompt} for prompt in "abc")
    flags = ("--input-prompts=in.jsonl", "--resume", "--concurrency=1", *OUT)
    client.script = {"b": send(signal.SIGINT)}
    job.run(*flags, *first, status=130)
    client.script = {}
    job.run(*flags, *then)
    asked = [(prompt, options["background"]) for prompt, options in client.calls]
    assert asked == [("a", not first), ("b", not first), ("b", not then), ("c", not then)]
