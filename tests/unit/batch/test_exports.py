"""Results as Parquet and as a workbook."""

import datetime
import decimal
import os
import signal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.scripted_engine import answer
from tests.unit.batch.support import kill_at_every_point, send

NAMES = ["out.parquet", "out.xlsx"]


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    header, *rows = openpyxl.load_workbook(path).active.values
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_parquet_columns_keep_the_types_that_they_came_with(job):
    moment = datetime.datetime(2024, 2, 1, 12, 30, 0, 5)
    columns = {
        "id": pa.array([7, 8], pa.int32()),
        "at": pa.array([moment, None], pa.timestamp("us", "Europe/Paris")),
        "day": pa.array([moment.date(), None]),
        "price": pa.array([decimal.Decimal("1.10"), None], pa.decimal128(9, 2)),
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "blob": pa.array([b"\0\xff", b""]),
        "vector": pa.array([[0.1], []], pa.list_(pa.float32())),
        "meta": pa.array([{"seen": [moment], "by": "x"}, None]),
        "empty": pa.array([None, None], pa.int8()),
    }
    pq.write_table(pa.table({"prompt": ["a", "b"], **columns}), job / "in.parquet")
    job.run("--input-prompts=in.parquet", "--results-file=out.parquet")
    table = pq.read_table(job / "out.parquet")
    assert table.select(columns).equals(pq.read_table(job / "in.parquet").select(columns))
    assert table["text"].to_pylist() == [answer("a", 100), answer("b", 100)]
    assert (table["error"].type, table["total_tokens"].type) == (pa.string(), pa.int64())


def test_parquet_columns_get_the_type_that_holds_every_value(job, monkeypatch):
    monkeypatch.setattr("triton_vllm_client.batch.writing.table._BATCH_BYTES", 1)
    cases = {
        "late": ([None, 2], pa.int64(), [None, 2]),
        "number": ([1, 2.5], pa.float64(), [1, 2.5]),
        "mixed": ([True, 1], pa.string(), ["true", "1"]),
        "huge": ([1, 2**64], pa.string(), ["1", str(2**64)]),
        "tags": ([[], ["x"]], pa.list_(pa.string()), [[], ["x"]]),
        "bare": ([{}, None], pa.string(), ["{}", None]),
        "ragged": ([[1], ["x"]], pa.string(), ["[1]", '["x"]']),
    }
    job.jsonl({"prompt": "a"} | {name: case[0][n] for name, case in cases.items()} for n in (0, 1))
    job.run("--input-prompts=in.jsonl", "--results-file=out.parquet")
    table = pq.read_table(job / "out.parquet")
    for name, (_, kind, values) in cases.items():
        assert (table[name].type, table[name].to_pylist()) == (kind, values)


def test_vectors_are_lists_of_floats_and_answers_have_the_schemas_types(job):
    job.prompts(['!say={"stars": 4}', "!say=no"])
    job.run("--embed", "-m", "embedder", "--results-file=vectors.parquet")
    vectors = pq.read_table(job / "vectors.parquet")["embedding"]
    assert (vectors.type, vectors.to_pylist()) == (pa.list_(pa.float32()), [[17], [7]])
    (job / "s.json").write_text('{"properties": {"stars": {"type": "number"}}}')
    job.run("--json-schema=s.json", "--results-file=out.parquet", status=1)
    stars = pq.read_table(job / "out.parquet")["answer.stars"]
    assert (stars.type, stars.to_pylist()) == (pa.float64(), [4, None])


def test_in_a_workbook_text_stays_text_under_a_frozen_header(job):
    texts = ["=1+1", "{=A1}", "00123", "https://example.com", "<r>x</r>", " a\n"]
    job.jsonl({"prompt": "a", "=x": text, "n": 1.5, "long": 10**17 + 1} for text in texts)
    job.run("--input-prompts=in.jsonl", "--results-file=out.xlsx")
    sheet = openpyxl.load_workbook(job / "out.xlsx").active
    assert sheet.freeze_panes == "A2"
    assert {cell.data_type for row in sheet for cell in row} == {"s", "n"}
    assert [(row["=x"], row["n"], row["long"]) for row in read(job / "out.xlsx")] == [
        (text, 1.5, "100000000000000001") for text in texts
    ]


def test_a_text_too_long_for_a_cell_goes_on_in_the_next_columns(job):
    long = "😀" * 20_000 + "x" * 30_000
    job.jsonl([{"prompt": "a", "note": "short", "z": 1}, {"prompt": "b", "note": long, "z": 2}])
    told = job.run("--input-prompts=in.jsonl", "--results-file=out.xlsx").stderr
    assert "values of 'note' go on in 'note (2)'" in told
    first, second = read(job / "out.xlsx")
    assert second["note"] + second["note (2)"] + second["note (3)"] == long
    assert (first["note"], first["note (2)"], first["z"], second["z"]) == ("short", None, 1, 2)


def test_too_many_rows_for_a_sheet_are_refused_before_any_work(job, client):
    job.prompts("ab")
    done = job.run("--results-file=out.xlsx", "--iterations=524288", status=1)
    assert "1,048,576 rows do not fit a sheet" in done.stderr
    assert (os.listdir(job.path), client.options) == (["prompts.txt"], None)


@pytest.mark.parametrize("name", NAMES)
def test_the_file_appears_only_once_a_resumed_job_is_whole(job, client, name):
    job.prompts("abc")
    (job / name).write_text("an earlier job's")
    flags = ("--results-file", name, "--concurrency=1", "--max-tokens=2")
    assert "has no .job.json" in job.run(*flags, "--resume", status=1).stderr
    client.script = {"b": send(signal.SIGINT)}
    assert f"{name}.job.jsonl: 1 of 3 rows saved" in job.run(*flags, status=130).stderr
    assert not (job / name).exists()
    client.script = {}
    assert "1 row to keep and 2 to do" in job.run(*flags, "--resume").stderr
    assert [row["text"] for row in read(job / name)] == [answer(prompt, 2) for prompt in "abc"]


@pytest.mark.parametrize("name", NAMES)
def test_a_retry_rewrites_the_file_unless_someone_has_edited_it(job, name):
    flags = ("--input-prompts=in.jsonl", "--results-file", name)
    job.jsonl(['"a"', "{broken"])
    job.run(*flags, status=1)
    job.jsonl(['"a"', '"b"'])
    (job / name).write_text("with notes")
    assert "was changed; rename it" in job.run(*flags, "--retry-failed", status=1).stderr
    assert (job / name).rename(job / "mine").read_text() == "with notes"
    job.run(*flags, "--retry-failed")
    assert [(row["prompt"], row["error"]) for row in read(job / name)] == [("a", None), ("b", None)]


@pytest.mark.extended
def test_a_kill_at_any_point_leaves_no_file_or_a_whole_one(job):
    job.prompts("ab")
    job.run("--results-file=whole.parquet", "--max-tokens=2")
    whole = (job / "whole.parquet").read_bytes()
    pairs = kill_at_every_point(job, "out.parquet", "--max-tokens=2", "--resume")
    assert {left for left, _ in pairs} == {None, whole}
    assert {ended for _, ended in pairs} == {whole}


def test_a_job_begun_as_text_under_such_a_name_goes_on_as_text(job):
    job.prompts("ab")
    job.run("--results-file=out.txt", "--limit=1")
    for suffix in ("", ".job.json", ".job.db"):
        (job / f"out.txt{suffix}").rename(job / f"out.parquet{suffix}")
    assert "1 row to keep" in job.run("--results-file=out.parquet", "--resume").stderr
    assert answer("b", 100) in (job / "out.parquet").read_text()


def test_a_stream_cannot_take_these_formats(job):
    job.prompts("a")
    done = job.run("--results-file=-", "--results-format=parquet", status=1)
    assert "needs an ordinary file" in done.stderr
