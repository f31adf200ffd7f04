"""A new job never destroys what is in its results file."""

import shutil
import signal
from pathlib import Path

import pytest

from tests.unit.batch.support import send

NAMES = ["out.txt", "out.csv", "out.parquet"]


def contents(job):
    """Of all but the journals, whose bytes change as they are read."""
    return {
        file.name: file.read_bytes() for file in job.path.iterdir() if ".job.db" not in file.name
    }


@pytest.mark.parametrize("name", NAMES)
def test_an_unfinished_job_stops_a_new_one(job, client, name):
    Path("prompts.txt").write_text("a\nb\nc\n")
    client.script["c"] = send(signal.SIGTERM)
    flags = ("--results-file", name, "--concurrency", 1)
    job.run(*flags, status=143)
    before, client.script = contents(job), {}

    said = job.run(*flags, status=1).stderr
    assert "2 of 3 rows" in said and "--resume" in said and "--overwrite" in said
    assert contents(job) == before
    job.run(*flags, "--overwrite")
    assert [prompt for prompt, _ in client.calls[3:]] == ["a", "b", "c"]
    assert not list(job.path.glob("out.1*"))


@pytest.mark.parametrize("name", NAMES)
def test_other_files_are_set_aside_with_their_records(job, client, name):
    first, second = (name.replace(".", f".{number}.") for number in (1, 2))
    Path("prompts.txt").write_text("a\nb\n")
    Path(name).write_text("my notes")
    Path(name).chmod(0o600)
    assert f"is now {first}" in job.run("--results-file", name).stderr
    results = Path(name).read_bytes()
    assert f"is now {second}" in job.run("--results-file", name, "--max-tokens", 3).stderr

    assert (Path(first).read_text(), Path(second).read_bytes()) == ("my notes", results)
    assert Path(name).read_bytes() != results and Path(name).stat().st_mode & 0o777 == 0o600
    assert "2 rows to keep" in job.run("--results-file", second, "--resume").stderr


def test_results_that_were_set_aside_are_no_input(job, client):
    Path("a.txt").write_text("a\n")
    for _ in range(3):
        job.run("--input-prompts", ".")
    assert [prompt for prompt, _ in client.calls] == ["a"] * 3


@pytest.mark.parametrize(
    ("flags", "column"), [(["--chat"], "image"), (["--transcribe", "-m", "whisper"], "audio")]
)
def test_a_replaced_picture_or_recording_is_a_changed_input(job, flags, column):
    Path("in.csv").write_text(f"prompt,{column}\na,one\nb,two\n")
    Path("one").write_text("first")
    flags = ("--input-prompts", "in.csv", "--results-file", "out.jsonl", "--resume", *flags)
    job.run(*flags, "--limit", 1)
    Path("one").write_text("other")
    assert "line 2 names a file that differs" in job.run(*flags, status=1).stderr
    Path("one").write_text("first")
    Path("two").write_text("second")
    assert "1 row to keep and 1 to do" in job.run(*flags).stderr


@pytest.mark.parametrize(
    ("folder", "flags", "due"),
    [
        ("pictures", ["--input-prompts", "in.csv", "--chat"], ["b", "c"]),
        (
            "workbook",
            ["--input-prompts", "in.xlsx", "--template", "{topic}: {prompt}", "--all-cells"],
            [": b", "fish: c"],
        ),
    ],
)
def test_a_record_without_fingerprints_or_file_checksums_resumes(job, client, folder, flags, due):
    shutil.copytree(Path(__file__).with_name("format_1") / folder, job.path, dirs_exist_ok=True)
    kept = Path("out.jsonl").read_bytes()
    job.run(*flags, "--results-file", "out.jsonl", "--resume")
    assert Path("out.jsonl").read_bytes().startswith(kept) and len(kept.splitlines()) == 1
    assert [p if isinstance(p, str) else p[-1]["content"] for p, _ in client.calls] == due
