"""The command's flags, formats and messages."""

import json
import os
import signal
import subprocess
import sys
from unittest.mock import ANY

import pytest

from tests.batch.support import FAIL, PASS, SEPARATOR
from tests.support.scripted_engine import answer
from tests.unit.batch.support import hang, send


def test_iterations_adapter_and_excluded_inputs(job):
    job.prompts("ab")
    done = job.run("--iterations=2", "-l", "gamma", "--exclude-inputs-in-outputs", "-v")
    expected = "".join(answer(prompt, 100, "gamma") + SEPARATOR for prompt in "abab")
    assert (job / "results.txt").read_text() == expected
    assert sorted(done.stdout.split(SEPARATOR)) == sorted((expected + PASS).split(SEPARATOR))


def test_several_adapters_are_compared_with_the_base_model(job, monkeypatch):
    job.prompts("ab", "piped")
    with (job / "piped").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        job.run("--input-prompts=-", "--results-file=out.CSV", "-l", "gamma", "-l", "delta")
    (job / "out.CSV").rename(job / "out.csv")
    assert [(row["id"], row["lora_name"], row["text"]) for row in job.rows("out.csv")] == [
        (str(number), lora, answer(prompt, 100, lora))
        for number, prompt in enumerate("ab")
        for lora in ("", "gamma", "delta")
    ]


def test_answers_are_held_to_the_schema(job):
    schema = {"type": "object", "properties": {"stars": {"maximum": 5}}}
    (job / "schema.json").write_text(json.dumps(schema))
    job.prompts(['!say={"stars": 4}', '!say={"stars": 6}', "!say=no", '!say={"stars": 4 }'])
    job.run("--json-schema=schema.json", "--results-file=out.csv", "--max-tokens=3", status=1)
    rows = job.rows("out.csv")
    assert [row["answer.stars"] for row in rows] == ["4", "", "", ""]
    causes = ["breaks the schema at $.stars", "not valid JSON", "cut off"]
    assert all(cause in row["error"] for cause, row in zip(causes, rows[1:], strict=True))


@pytest.mark.parametrize("mode", [(), ("-s",)])
def test_one_question_prints_only_its_answer_and_writes_no_file(job, mode):
    assert job.run("--prompt", "a", *mode).stdout == answer("a", 100) + "\n"
    assert os.listdir(job.path) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-l", "gama"), "did you mean 'gamma'"),
        (("--embed",), "needs an embedding model"),
        (("-m", "embedder"), "pass --embed"),
    ],
)
def test_a_job_that_the_server_cannot_do_leaves_earlier_results(job, flags, message):
    job.prompts("a")
    (job / "results.txt").write_text("earlier")
    assert message in job.run(*flags, status=1).stderr
    assert (job / "results.txt").read_text() == "earlier"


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
def test_input_is_checked_before_a_private_server_starts(job, flags, message):
    job.prompts("a")
    done = job.run("--local", *flags, status=1)
    assert message in done.stderr
    assert "llm-server:" not in done.stderr
    assert os.listdir(job.path) == ["prompts.txt"]


def test_it_never_writes_over_its_input(job):
    job.prompts("a")
    (job / "soft").symlink_to("prompts.txt")
    (job / "hard").hardlink_to(job / "prompts.txt")
    (job / "beside.job.json").hardlink_to(job / "prompts.txt")
    for name in ("./prompts.txt", "soft", "hard", "beside"):
        assert "would overwrite the input" in job.run("--results-file", name, status=1).stderr
    with (job / "prompts.txt").open() as file:
        saved = os.dup(0)
        os.dup2(file.fileno(), 0)
        try:
            done = job.run("--input-prompts=-", "--results-file=hard", status=1)
        finally:
            os.dup2(saved, 0)
            os.close(saved)
    assert "would overwrite the input" in done.stderr
    assert (job / "prompts.txt").read_text() == "a\n"


def test_help_imports_nothing_heavy():
    code = "from triton_vllm_client.batch.command.cli import main; main(['--help'])"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and "examples:" in done.stdout
    assert not imported & {"grpc", "numpy", "rich", "jsonschema", "pyarrow", "sqlite3"}


def test_a_failed_row_keeps_its_place_in_the_text_format_and_its_cause_is_listed(job):
    job.jsonl(['"a"', "{broken", '"c"'])
    done = job.run("--input-prompts=in.jsonl", "--exclude-inputs-in-outputs", status=1)
    entries = (job / "results.txt").read_text().split(SEPARATOR)
    assert entries == [answer("a", 100), "", answer("c", 100), ""]
    assert "Row 1 (line 2) failed: not valid JSON" in done.stderr
    assert done.stdout == FAIL


def test_a_slow_row_holds_up_no_other(job, client):
    prompts = job.prompts(["slow", *map(str, range(300)), "last"])
    client.script = {"slow": hang, "last": send(signal.SIGTERM)}
    flags = ("--concurrency=2", "--max-tokens=1", "--results-file=out.jsonl")
    assert "300 of 302 rows saved" in job.run(*flags, status=143).stderr
    assert job.count() == 0
    client.script = {}
    assert "300 rows to keep and 2 to do" in job.run(*flags, "--resume").stderr
    assert [row["text"] for row in job.rows()] == [answer(prompt, 1) for prompt in prompts]


def test_piped_output_is_plain_lines(job):
    job.jsonl([{"id": "\x1b]0;owned\x07[bold]\nPASS", "prompt": ""}, {"prompt": "a"}])
    done = job.run("--input-prompts=in.jsonl", "-s", status=1)
    assert all(line.isprintable() for line in done.stderr.split("\n"))
    assert "[bold]\\nPASS (line 1) failed: no prompt" in done.stderr


def test_the_connection_flags_reach_the_sdk(job, client):
    job.run("--prompt=a", "--tls-server-name=triton", "--metadata=team=a")
    assert client.options["tls"].server_name == "triton"
    assert client.options["metadata"] == {"team": "a"}


@pytest.mark.parametrize(
    "flags",
    [
        *([name] for name in ("a.XLS", "a.jsonl.gz", "a.json", "a.tsv")),
        ["a.xlsx", "--results-format=csv"],
        ["a.feather", "--resume"],
    ],
)
def test_a_results_name_that_promises_another_format_is_refused(job, client, flags):
    job.prompts("a")
    assert ".jsonl or .csv" in job.run("--results-file", *flags, status=1).stderr
    assert (os.listdir(job.path), client.options) == (["prompts.txt"], None)


def test_a_named_format_may_go_under_a_name_for_text(job):
    job.prompts("a")
    job.run("--results-file=out.json", "--results-format=jsonl")
    assert job.rows("out.json")[0]["text"] == answer("a", 100)


EMBED = ("--embed", "-m", "embedder", "--input-prompts=in.jsonl", "--results-file=out.jsonl")


def test_embedding_settings_are_sent_or_refused_by_name(job, client):
    own = [None, {"dimensions": 2, "lora_name": "gamma"}, {"temperature": 0}]
    job.jsonl({"prompt": "a", "sampling_parameters": each} for each in own)
    job.run(*EMBED, "--sampling-parameters", '{"truncate_prompt_tokens": "256"}', status=1)
    both = {"background": True, "truncate_prompt_tokens": 256, "caller": ANY}
    assert [options for _, options in client.calls] == [
        {"request_id": "0", "lora": None, **both},
        {"request_id": "1", "lora": "gamma", "dimensions": 2, **both},
    ]
    assert "no field 'temperature'" in job.rows()[2]["error"]
    assert "no field 'max_tokens'" in job.run(*EMBED, "--max-tokens=3", status=1).stderr


@pytest.mark.parametrize(
    ("row", "flags", "note"),
    [
        ({"prompt": "a"}, (*EMBED[3:], "--image-column=photo"), "no column 'photo'"),
        ({"prompt": "a", "image": "a.png"}, EMBED, "sends no pictures"),
        ({"messages": [{"role": "user", "content": "a"}]}, EMBED, "last user message"),
    ],
)
def test_what_is_not_sent_gets_a_note(job, row, flags, note):
    job.jsonl([row])
    assert note in job.run(*flags).stderr
