"""The tasks other than generation, and OpenAI's batch lines."""

import json
import signal

import pytest

from tests.unit.batch.support import send

FILES = ("--input-prompts=in.jsonl", "--results-file=out.jsonl")


def test_score_takes_a_query_and_a_document(job, client):
    (job / "in.csv").write_text("Query,Document,score\ncat,a cat,9\n,no query,9\n")
    job.run("--score", "-m", "reranker", "--input-prompts=in.csv", "--results-file=o.csv", status=1)
    good, bad = job.rows("o.csv")
    assert list(good)[:3] == ["id", "document", "score"]
    assert (good["score"], good["Query"], good["input_score"]) == ("0.6", "cat", "9")
    assert (bad["score"], bad["error"]) == ("", "no query")


def test_classify_writes_the_label_and_its_probability(job, client):
    job.jsonl([{"body": "fine", "label": "true"}])
    cut = '--sampling-parameters={"truncate_prompt_tokens": 9}'
    job.run("--classify", "-m", "classifier", "--template={body}", cut, *FILES)
    [row] = job.rows()
    assert (row["label"], row["probability"], row["input_label"]) == ("FINE", 0.75, "true")
    assert client.calls[0][1]["truncate_prompt_tokens"] == 9


def test_transcribe_takes_paths_and_embedded_sound(job, client):
    (job / "a.wav").write_text("from a file")
    own = {"sampling_parameters": {"language": "de"}}
    job.jsonl([{"audio": "a.wav"}, {"audio": "data:audio/wav;base64,aGk=", **own}, {"audio": "b"}])
    job.run("--transcribe", "-m", "whisper", *FILES, status=1)
    rows = job.rows()
    assert [(row["audio"], row["text"], row["language"]) for row in rows] == [
        ("a.wav", "from a file", "en"),
        ("", "hi", "de"),
        ("b", None, None),
    ]
    assert rows[2]["error"] == "the audio 'b' is not a file"
    assert "temperature" not in client.calls[0][1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--score",), "no 'query' column"),
        (("--transcribe",), "no 'audio' column"),
        (("--classify",), "--classify needs a classifier, and scripted is a model that generates"),
        (("-m", "reranker"), "scripted is a reranker; pass --score"),
        (("--classify", "--chat"), "--classify takes no --chat"),
        (("--classify", "--max-tokens=3"), "no field 'max_tokens'"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(job, flags, message):
    job.prompts("a")
    assert message in job.run(*flags, status=1).stderr


def line(name, model="vllm_model", url="/v1/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": model, **body}}


def test_batch_lines_run_on_their_own_routes_and_models(job, client):
    job.jsonl(
        [
            line("a", prompt="x"),
            line("b", "embedder", "/v1/embeddings", input="y"),
            line("c", "vllm_model:gamma", prompt="z"),
        ]
    )
    assert "Tokens: 3 read" in job.run(*FILES).stderr
    assert [(path, each["model"], each["lora"]) for path, each in client.calls] == [
        ("/v1/completions", "vllm_model", None),
        ("/v1/embeddings", "embedder", None),
        ("/v1/completions", "vllm_model", "gamma"),
    ]
    first = job.rows()[0]
    assert list(first) == ["id", "custom_id", "response", "error"]
    assert first["response"]["body"]["asked"] == {"model": "vllm_model", "prompt": "x"}


def test_a_bad_batch_line_fails_alone_and_can_be_mended(job):
    bad = [line("a", "gpt-4o"), "{broken", line("c", stream=True), line("d", refuse=True)]
    job.jsonl([*bad, line("e")])
    assert "(line 4) failed: HTTP 400: refused" in job.run(*FILES, status=1).stderr
    rows = job.rows()
    assert [row["custom_id"] for row in rows] == ["a", None, "c", "d", "e"]
    assert [row["response"] and row["response"]["status_code"] for row in rows[2:]] == [
        None,
        400,
        200,
    ]
    assert "no model or adapter 'gpt-4o'" in rows[0]["error"]["message"]
    job.jsonl(map(line, "abcde"))
    job.run(*FILES, "--retry-failed")
    assert [row["response"]["status_code"] for row in job.rows()] == [200] * 5
    assert job.rows()[4] == rows[4]


def test_a_batch_file_resumes(job, client):
    job.jsonl(line(name, prompt=name) for name in "abc")
    client.script = {"b": send(signal.SIGTERM)}
    job.run(*FILES, "--concurrency=1", status=143)
    client.script = {}
    assert "1 row to keep and 2 to do" in job.run(*FILES, "--resume").stderr
    assert [row["custom_id"] for row in job.rows()] == ["a", "b", "c"]


def test_a_file_written_for_another_service_runs_on_the_named_model(job, client):
    (job / "in.jsonl").write_text(json.dumps([line("a", "gpt-4o")]))
    assert "--model NAME runs every line" in job.run(*FILES, status=1).stderr
    job.run(*FILES, "-m", "vllm_model")
    assert client.calls[0][1]["model"] == "vllm_model"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--max-tokens=3", "drop max_tokens"),
        ("--embed", "drop --embed"),
        ("--results-file=out.parquet", "end --results-file in .jsonl"),
        ("--results-file=out.csv", "end --results-file in .jsonl"),
    ],
)
def test_what_a_batch_file_cannot_honour_is_refused(job, flag, message):
    job.jsonl([line("a")])
    assert message in job.run(*FILES, flag, status=1).stderr
