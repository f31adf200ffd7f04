"""What only a process of its own or real Triton can show, on the scripted engine."""

import json
import os
import subprocess

from tests.batch.support import FAIL, PASS, SEPARATOR, Folder
from tests.support.endpoints import free_port
from tests.support.scripted_engine import answer

JSONL = ("--input-prompts", "in.jsonl", "--results-file", "out.jsonl")


def test_the_defaults_are_those_of_nvidias_sample_client(job):
    prompts = job.prompts(["slow !delay=0.002", "quick ", "!empty"])
    assert job.run().stdout == PASS
    expected = "".join(prompt + answer(prompt, 100) + SEPARATOR for prompt in prompts)
    assert (job / "results.txt").read_text() == expected
    record = json.loads((job / "results.txt.job.json").read_text())
    sampling = record["settings"]["sampling_parameters"]
    assert sampling == {"temperature": 0.1, "top_p": 0.95, "max_tokens": 100}
    assert (record["format_version"], record["served_model"]["source"]) == (1, "scripted")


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


def test_bad_rows_fail_alone_and_keep_their_place(job):
    unknown = {"prompt": "c", "sampling_parameters": {"lora_name": "nope"}}
    job.jsonl([{"prompt": "a"}, "{broken", unknown, {"prompt": "w " * 100_001}, {"prompt": "e"}])
    assert job.run(*JSONL, status=1).stdout == FAIL
    rows = job.rows()
    assert [row["text"] for row in rows] == [answer("a", 100), None, None, None, answer("e", 100)]
    causes = ["not valid JSON", "NOT_FOUND", "longer than 100000"]
    assert all(cause in row["error"] for cause, row in zip(causes, rows[1:4], strict=True))


def test_rows_unfinished_at_the_stream_timeout_fail(job, batch_server):
    job.prompts(["!delay=600", "!delay=600", "never begun"])
    job.run("-t", 0.2, "--concurrency=2", "--results-file=out.jsonl", status=1)
    assert [row["error"].split(":")[0] for row in job.rows()] == ["DEADLINE_EXCEEDED"] * 3
    batch_server.assert_idle()


def test_a_dry_run_shows_prompts_and_counts_and_writes_nothing(job):
    (job / "in.csv").write_text("Body\nx y\n" + "w " * 100_001 + "\nleft out\n")
    flags = ("--input-prompts=in.csv", "--template=Say {body}", "--system=Be brief", "--limit=2")
    done = job.run(*flags, "--dry-run", status=1)
    assert done.stdout.startswith("--- row 0, line 2: 5 tokens\nBe brief\nSay x y\n--- row 1,")
    assert "would fail: the context holds 100,000" in done.stdout
    assert "left out" not in done.stdout
    assert os.listdir(job.path) == ["in.csv"]


def test_with_no_server_it_says_what_to_do_and_touches_nothing(tmp_path):
    offline = Folder(tmp_path, f"127.0.0.1:{free_port()}")
    offline.prompts("a")
    (offline / "results.txt").write_text("earlier")
    done = offline.run(status=1)
    assert "llm-server" in done.stderr and "--local" in done.stderr
    assert done.stdout == FAIL
    assert (offline / "results.txt").read_text() == "earlier"
    assert sorted(os.listdir(offline.path)) == ["prompts.txt", "results.txt"]


def test_two_runs_cannot_share_a_results_file(job):
    job.prompts(["a", "!delay=600"])
    with job.start("--results-file=out.jsonl") as first:
        job.wait_for_rows(1)
        (job / "link.jsonl").hardlink_to(job / "out.jsonl")
        assert "another run" in job.run("--results-file=link.jsonl", status=1).stderr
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


def test_a_model_that_the_server_lacks_is_named(job):
    assert "no model 'nope'" in job.run("--prompt=a", "-m", "nope", status=1).stderr
