"""`map` on lists and tables, through `SyncClient`."""

import datetime
import json
import os
import signal
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest

from tests.support.scripted_engine import answer
from tests.unit.batch.support import hang
from triton_vllm_client import Client, InvalidArgumentError, SyncClient, UnavailableError

DAY = datetime.date(2024, 2, 1)
COLUMNS = {"text": ["a", None, "c"], "day": [DAY] * 3}
OWN = ["id", "prompt", "text", "finish_reason", "prompt_tokens", "completion_tokens"]
OWN += ["total_tokens", "error"]


@pytest.fixture
def sync(client, monkeypatch, tmp_path):
    monkeypatch.setattr(Client, "_for_a_job", lambda _, model, on_retry: client("", model=model))
    monkeypatch.chdir(tmp_path)
    with SyncClient() as opened:
        yield opened


def as_rows(table):
    return table if isinstance(table, list) else pa.table(table).to_pylist()


def as_list(columns):
    return pa.table(columns).to_pylist()


@pytest.mark.parametrize("make", [as_list, pd.DataFrame, pl.DataFrame, pa.table])
def test_the_same_kind_comes_back_and_a_bad_row_fails_alone(sync, make, capfd):
    done = sync.map(make(COLUMNS), template="Say {text}", max_tokens=3)
    assert type(done) is type(make(COLUMNS))
    rows = as_rows(done)
    assert list(rows[0]) == [*OWN, "input_text", "day"]
    assert [(row["text"], row["error"], row["input_text"], row["day"]) for row in rows] == [
        (answer("Say a", 3), None, "a", DAY),
        (None, "nothing in 'text'", None, DAY),
        (answer("Say c", 3), None, "c", DAY),
    ]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_an_empty_table_gets_the_same_columns_with_no_server(sync, client, make):
    empty = sync.map(make(COLUMNS)[:0], template="{text}")
    assert (len(empty), client.options) == (0, None)
    full = sync.map(make(COLUMNS), template="{text}")
    assert pa.table(empty).schema.types[:-1] == pa.table(full).schema.types[:-1]


def test_pandas_keeps_its_index_and_its_types(sync, client):
    index = pd.MultiIndex.from_tuples([("z", 1), ("z", 1), ("a", 0)], names=["k", "n"])
    columns = {"ID": [7, 8, 9], "kind": pd.Categorical(list("xyx"))}
    columns[0] = pd.array([1, None, 3], "Int64")
    columns["tags"] = [np.array(["p", "q"])] * 3
    columns["at"] = pd.to_datetime(["2024-02-01", None, None])
    frame = pd.DataFrame(columns, index)
    before = frame.copy()
    done = sync.map(frame, template="{kind}/{0}/{tags[1]}/{at}")
    assert list(done["prompt"]) == ["x/1/q/2024-02-01T00:00:00", "y//q/", "x/3/q/"]
    pd.testing.assert_frame_equal(frame, before)
    for name in ("kind", "at"):
        pd.testing.assert_series_equal(done[name], frame[name])
    assert list(done["id"]) == [7, 8, 9]
    assert list(sync.map(frame["kind"]).index) == list(index)


def test_a_list_holds_prompts_or_chats(sync):
    done = sync.map(iter(["a", [{"role": "user", "content": "b"}], None, 5]), chat=True)
    assert [(row["prompt"], row["error"]) for row in done] == [
        *(("a", None), ("b", None), ("", "no prompt"), ("", "the prompt must be text, not 5"))
    ]


class Review(pydantic.BaseModel):
    stars: int
    tags: list[str]
    year: int | None = None


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_pydantic_model_gives_typed_answer_columns(sync, make):
    prompts = ['!say={"stars":4,"tags":["x"]}', '!say={"stars": 4, "tags": ["a b"]}']
    done = pa.table(sync.map(make({"prompt": prompts}), json_schema=Review, max_tokens=2))
    assert (done["answer.stars"].type, done["answer.stars"].to_pylist()) == (pa.int64(), [4, None])
    assert (done["answer.year"].type, done["answer.year"].null_count) == (pa.int64(), 2)
    assert done["answer.tags"].to_pylist() == [["x"], None]
    assert done["error"].to_pylist() == [None, "the answer was cut off; raise max_tokens"]


def test_another_task(sync):
    done = sync.map(pl.Series(["ab", "abc"]), task="embed", model="embedder")
    assert done["embedding"].to_list() == [[2.0], [3.0]]


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet", "out.xlsx"])
def test_ctrl_c_stops_it_and_the_same_call_resumes(sync, client, name):
    async def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await hang()

    client.script = {"b": interrupt}
    with pytest.raises(KeyboardInterrupt):
        sync.map(list("abc"), results_file=name, concurrency=1)
    client.script, client.calls = {}, []
    done = sync.map(list("abc"), results_file=name)
    assert [prompt for prompt, _ in client.calls] == ["b", "c"]
    assert done == sync.map(list("abc"), results_file=name) == sync.map(list("abc"))
    assert os.path.getsize(name)
    with pytest.raises(InvalidArgumentError, match="chat was not set and is now set"):
        sync.map(list("abc"), results_file=name, chat=True)


def test_the_results_file_is_that_of_llm_client(sync, job):
    job.jsonl(rows := [{"prompt": "a", "n": 1}, {"prompt": "b", "n": 2}])
    job.run("--input-prompts=in.jsonl", "--results-file=command.csv")
    sync.map(pd.DataFrame(rows), results_file=job / "map.csv")
    assert (job / "map.csv").read_bytes() == (job / "command.csv").read_bytes()


def test_failed_rows_are_redone_with_new_settings(sync, client):
    rows, options = ["!say=[1]", "!say=[ 1, 2 ]"], {"results_file": "out.jsonl"}
    sync.map(rows, json_schema={"type": "array"}, max_tokens=2, **options)
    done = sync.map(rows, retry_failed=True, max_tokens=9, **options)
    assert [json.loads(row["text"]) for row in done] == [[1], [1, 2]]
    assert len(client.calls) == 3


def test_a_server_at_fault_raises_its_own_error(sync, client):
    async def fail():
        raise UnavailableError("gone")

    client.script = {"a": fail}
    with pytest.raises(UnavailableError, match=r"see Retry\.max_wait\): gone"):
        sync.map(["a"])


@pytest.mark.parametrize(
    ("rows", "options", "words"),
    [
        ("text", {}, "rows must be a list"),
        (pl.LazyFrame(COLUMNS), {}, "collect it"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "two columns of one name"),
        (["a"], {"template": "{bdy}"}, "no column 'bdy' for template"),
        (["a"], {"template": 3}, "wrong type.*template"),
        (["a"], {"temprature": 1}, "did you mean 'temperature'"),
        (["a"], {"task": "rank"}, "task must be"),
        (["a"], {"model": "embedder"}, "pass task='embed'"),
        (["a"], {"json_schema": {"a": 1}}, "would allow any answer"),
        (["a"], {"results_file": "out.txt"}, "results_file must be"),
        (["a"], {"concurrency": 0}, "concurrency must be"),
    ],
)
def test_a_bad_argument_is_named(sync, rows, options, words):
    with pytest.raises(InvalidArgumentError, match=words):
        sync.map(rows, **options)
