"""The command's flags, formats and messages, on the scripted engine inside real Triton."""

import json
import os
import subprocess
import sys

import pytest

from tests.batch.support import FAIL, PASS, SEPARATOR, Folder
from tests.support.endpoints import free_port
from tests.support.scripted_engine import answer
from tests.support.waiting import wait_until

JSONL = ("--input-prompts", "in.jsonl", "--results-file", "out.jsonl")


@pytest.fixture
def offline(tmp_path):
    return Folder(tmp_path, f"127.0.0.1:{free_port()}")


@pytest.mark.parametrize("mode", [(), ("-s",)])
def test_the_defaults_are_those_of_nvidias_sample_client(job, mode):
    prompts = job.prompts(["slow !delay=0.002", "quick ", "!empty"])
    assert job.run(*mode).stdout == PASS
    expected = "".join(prompt + answer(prompt, 100) + SEPARATOR for prompt in prompts)
    assert (job / "results.txt").read_text() == expected
    record = json.loads((job / "results.txt.job.json").read_text())
    sampling = record["settings"]["sampling_parameters"]
    assert sampling == {"temperature": 0.1, "top_p": 0.95, "max_tokens": 100}
    assert (record["format_version"], record["served_model"]["source"]) == (1, "scripted")


def test_iterations_adapter_and_excluded_inputs(job):
    job.prompts("ab")
    done = job.run("--iterations=2", "-l", "gamma", "--exclude-inputs-in-outputs", "-v")
    expected = "".join(answer(prompt, 100, "gamma") + SEPARATOR for prompt in "abab")
    assert (job / "results.txt").read_text() == expected
    assert sorted(done.stdout.split(SEPARATOR)) == sorted((expected + PASS).split(SEPARATOR))


def test_a_row_holds_its_answer_usage_and_the_inputs_columns(job):
    own = {"max_tokens": 1, "lora_name": "delta", "n": 2}
    job.jsonl(
        [
            {"prompt": "a b", "text": "old", "n": 9},
            {"id": "x", "prompt": "c", "sampling_parameters": own},
        ]
    )
    job.run(*JSONL, "--offset=10", "--sampling-parameters", '{"max_tokens": "3"}')
    first, second = job.rows()
    assert first == {
        "id": 10,
        "prompt": "a b",
        "text": answer("a b", 3),
        "finish_reason": "length",
        "usage": {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5},
        "error": None,
        "input_text": "old",
        "n": 9,
    }
    assert second["id"] == "x"
    texts = [choice["text"] for choice in second["choices"]]
    assert texts == [answer("c", 1, "delta", index) for index in (0, 1)]


def test_several_adapters_are_compared_with_the_base_model(job):
    job.run(
        "--input-prompts=-", "--results-file=out.CSV", "-l", "gamma", "-l", "delta", input="a\nb"
    )
    (job / "out.CSV").rename(job / "out.csv")
    assert [(row["id"], row["lora_name"], row["text"]) for row in job.rows("out.csv")] == [
        (str(number), lora, answer(prompt, 100, lora))
        for number, prompt in enumerate("ab")
        for lora in ("", "gamma", "delta")
    ]


def test_bad_rows_fail_alone_and_keep_their_place(job):
    unknown = {"prompt": "c", "sampling_parameters": {"lora_name": "nope"}}
    job.jsonl([{"prompt": "a"}, "{broken", unknown, {"prompt": "w " * 100_001}, {"prompt": "e"}])
    assert job.run(*JSONL, status=1).stdout == FAIL
    rows = job.rows()
    assert [row["text"] for row in rows] == [answer("a", 100), None, None, None, answer("e", 100)]
    causes = ["not valid JSON", "NOT_FOUND", "longer than 100000"]
    assert all(cause in row["error"] for cause, row in zip(causes, rows[1:4], strict=True))

    done = job.run("--input-prompts=in.jsonl", "--exclude-inputs-in-outputs", status=1)
    entries = (job / "results.txt").read_text().split(SEPARATOR)
    assert entries == [answer("a", 100), "", "", "", answer("e", 100), ""]
    assert "Row 2 (line 3) failed: NOT_FOUND" in done.stderr


def test_answers_are_held_to_the_schema(job):
    schema = {"type": "object", "properties": {"stars": {"maximum": 5}}}
    (job / "schema.json").write_text(json.dumps(schema))
    job.prompts(['!say={"stars": 4}', '!say={"stars": 6}', "!say=no", '!say={"stars": 4 }'])
    job.run("--json-schema=schema.json", "--results-file=out.csv", "--max-tokens=3", status=1)
    rows = job.rows("out.csv")
    assert [row["answer.stars"] for row in rows] == ["4", "", "", ""]
    causes = ["breaks the schema at $.stars", "not valid JSON", "cut off"]
    assert all(cause in row["error"] for cause, row in zip(causes, rows[1:], strict=True))


def test_rows_unfinished_at_the_stream_timeout_fail(job, batch_server):
    job.prompts(["!delay=600", "!delay=600", "never begun"])
    job.run("-t", 0.2, "--concurrency=2", "--results-file=out.jsonl", status=1)
    assert [row["error"].split(":")[0] for row in job.rows()] == ["DEADLINE_EXCEEDED"] * 3
    batch_server.assert_idle()


@pytest.mark.parametrize("mode", [(), ("-s",)])
def test_one_question_prints_only_its_answer_and_writes_no_file(job, mode):
    assert job.run("--prompt", "a", *mode).stdout == answer("a", 100) + "\n"
    assert os.listdir(job.path) == []


def test_a_dry_run_shows_prompts_and_counts_and_writes_nothing(job):
    (job / "in.csv").write_text("Body\nx y\n" + "w " * 100_001 + "\nleft out\n")
    flags = ("--input-prompts=in.csv", "--template=Say {body}", "--system=Be brief", "--limit=2")
    done = job.run(*flags, "--dry-run", status=1)
    assert done.stdout.startswith("--- row 0, line 2: 5 tokens\nBe brief\nSay x y\n--- row 1,")
    assert "would fail: the context holds 100,000" in done.stdout
    assert "left out" not in done.stdout
    assert os.listdir(job.path) == ["in.csv"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-l", "gama"), "did you mean 'gamma'"),
        (("-m", "nope"), "no model 'nope'"),
        (("--embed",), "needs an embedding model"),
        (("-m", "embedder"), "pass --embed"),
    ],
)
def test_a_job_that_the_server_cannot_do_leaves_earlier_results(job, flags, message):
    job.prompts("a")
    (job / "results.txt").write_text("earlier")
    assert message in job.run(*flags, status=1).stderr
    assert (job / "results.txt").read_text() == "earlier"


def test_with_no_server_it_says_what_to_do_and_touches_nothing(offline):
    offline.prompts("a")
    (offline / "results.txt").write_text("earlier")
    done = offline.run(status=1)
    assert "llm-server" in done.stderr and "--local" in done.stderr
    assert done.stdout == FAIL
    offline.run("--results-file=new.txt", status=1)
    assert (offline / "results.txt").read_text() == "earlier"
    assert sorted(os.listdir(offline.path)) == ["prompts.txt", "results.txt"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--sampling-parameters", '{"temprature": 1}'), "did you mean 'temperature'"),
        (("--max-tokens=0",), "max_tokens must be"),
        (("--input-prompts=none.txt",), "cannot read none.txt"),
        (("--input-prompts=/dev/null",), "holds no prompts"),
        (("--results-file=no/such/folder.txt",), "cannot write no/such/folder.txt"),
        (("--template={bdy}",), "no column 'bdy'"),
        (("--input-prompts=-", "--resume"), "standard input cannot be resumed"),
        (("--results-file=-", "--resume"), "ordinary file"),
        (("--retry-failed",), "no results"),
    ],
)
def test_input_is_checked_before_a_private_server_starts(tmp_path, flags, message):
    folder = Folder(tmp_path, None)
    folder.prompts("a")
    done = folder.run("--local", *flags, status=1)
    assert message in done.stderr
    assert "llm-server:" not in done.stderr


def test_it_never_writes_over_its_input(offline):
    offline.prompts("a")
    (offline / "soft").symlink_to("prompts.txt")
    (offline / "hard").hardlink_to(offline / "prompts.txt")
    (offline / "beside.job.json").hardlink_to(offline / "prompts.txt")
    for name in ("./prompts.txt", "soft", "hard", "beside"):
        assert "would overwrite the input" in offline.run("--results-file", name, status=1).stderr
    with (offline / "prompts.txt").open() as file:
        done = offline.run("--input-prompts=-", "--results-file=hard", stdin=file, status=1)
    assert "would overwrite the input" in done.stderr
    assert (offline / "prompts.txt").read_text() == "a\n"


def test_two_runs_cannot_share_a_results_file(job):
    job.prompts(["a", "!delay=600"])
    with job.start("--results-file=out.jsonl") as first:
        job.wait_for_rows(1)
        (job / "link.jsonl").hardlink_to(job / "out.jsonl")
        for name in ("out.jsonl", "link.jsonl"):
            assert "another run" in job.run("--results-file", name, status=1).stderr
        first.terminate()
        first.wait()
    assert [row["prompt"] for row in job.rows()] == ["a"]


def test_results_on_standard_output_are_only_results(job):
    job.prompts("a")
    (job / "all").write_text("{}\n")
    flags = ("--results-file=/dev/stdout", "--results-format=jsonl")
    with (job / "all").open("a") as appended, job.start(*flags, stdout=appended) as process:
        assert process.wait() == 0
    assert [row.get("text") for row in job.rows("all")] == [None, answer("a", 100)]
    assert job.log.endswith(PASS)
    assert sorted(os.listdir(job.path)) == ["all", "log", "prompts.txt"]


def test_a_closed_pipe_stops_the_job_only_if_the_results_go_there(job):
    job.prompts(range(50))
    for flags, status in ((("-v",), 0), (("--results-file=-",), 141)):
        reader, writer = os.pipe()
        os.close(reader)
        with job.start(*flags, stdout=writer) as process:
            os.close(writer)
            assert process.wait() == status
        assert "Broken" not in job.log
    assert job.count("results.txt") == 50


def test_closed_standard_streams_do_not_leak_into_the_results(job):
    job.prompts("a")
    subprocess.run(
        ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *job.line("-v")], cwd=job.path, check=True
    )
    assert (job / "results.txt").read_text() == "a" + answer("a", 100) + SEPARATOR


def test_a_slow_row_does_not_idle_the_server(job, batch_server):
    job.prompts(["!delay=600", *range(300)])
    before = batch_server.status().generated_tokens
    with job.start("--concurrency=4", "--max-tokens=1", "--results-file=out.jsonl") as process:
        wait_until(lambda: batch_server.status().generated_tokens - before == 300, "the other rows")
        process.terminate()
        process.wait()
    assert job.count() == 0


def test_help_imports_nothing_heavy():
    code = "from triton_vllm_client.batch.cli import main; main(['--help'])"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and "examples:" in done.stdout
    assert not imported & {"grpc", "numpy", "rich", "jsonschema", "pyarrow", "sqlite3"}
