"""Each kind of file, table and task on real vLLM, against transformers' answers."""

import json
import re
import shutil
import subprocess
import sys

import nbclient
import nbformat
import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import pytest
from openai.types.chat import ChatCompletion

from tests.batch.shapes import ROWS, SHAPES, write_shapes
from tests.batch.support import Folder
from tests.support.audio import ENGLISH
from tests.support.runtime import ROOT
from tests.support.weights import LABELS
from triton_vllm_client import Client

TINY = ("-m", "tiny", "--temperature=0", "--max-tokens=6")
QUERY, DOCUMENTS = "Where is Oslo?", ["Cats purr.", "Oslo is the capital of Norway."]
REVIEWS = ROOT / "prompts" / "reviews.csv"


@pytest.fixture
def job(tmp_path, stack):
    return Folder(tmp_path, stack.grpc)


def test_every_shape_of_file_gives_the_models_answers(job, reference):
    write_shapes(job)
    job.jsonl(ROWS)
    job.run(*TINY, "--results-file=out.parquet", "--input-prompts", "in.jsonl", *SHAPES)
    expected = [row | {"text": reference.text(row["prompt"], 6, model="tiny")} for row in ROWS]
    found = pq.read_table(job / "out.parquet", columns=["code", "prompt", "text"])
    assert found.to_pylist() == expected * (1 + len(SHAPES))


def test_sharegpt_is_a_chat_without_its_last_answer(job, reference):
    job.jsonl(
        [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}]
    )
    job.run(*TINY, "--input-prompts=in.jsonl", "--results-file=out.jsonl")
    chat = [{"role": "user", "content": "Hi"}]
    assert job.rows()[0]["text"] == reference.text(chat, 6, model="tiny")


def test_batch_lines_run_on_their_own_routes_and_models(job, reference):
    chat, greedy = [{"role": "user", "content": "Hi"}], {"temperature": 0, "max_tokens": 6}
    sound = {"file_url": str(ENGLISH), "language": "en", "response_format": "text"}
    asked = [
        ("/v1/chat/completions", {"model": "tiny", "messages": chat, **greedy}),
        ("/v1/completions", {"model": "tiny:gamma", "prompt": "a", **greedy}),
        ("/v1/embeddings", {"model": "embedder", "input": "a cat"}),
        ("/v1/score", {"model": "reranker", "text_1": QUERY, "text_2": DOCUMENTS[1]}),
        ("/v1/audio/transcriptions", {"model": "whisper", **sound}),
        ("/v1/completions", {"model": "tiny", "prompt": "a", "temperature": -1}),
        ("/v1/images/generations", {"model": "tiny"}),
    ]
    job.jsonl(
        {"custom_id": f"n{place}", "method": "POST", "url": url, "body": body}
        for place, (url, body) in enumerate(asked)
    )
    job.run("--input-prompts=in.jsonl", "--results-file=out.jsonl", status=1)
    *answered, unknown = rows = job.rows()
    assert [row["custom_id"] for row in rows] == [f"n{place}" for place in range(len(asked))]
    assert [row["response"]["status_code"] for row in answered] == [200] * 5 + [400]
    reply, adapted, vector, score, heard, refused = (row["response"]["body"] for row in answered)
    [choice] = ChatCompletion.model_validate(reply).choices
    assert choice.message.content == reference.text(chat, 6, model="tiny")
    assert adapted["choices"][0]["text"] == reference.text("a", 6, model="tiny", lora="gamma")
    assert vector["data"][0]["embedding"] == pytest.approx(reference.embedding("a cat"), abs=1e-4)
    expected = reference.score(QUERY, DOCUMENTS[1])
    assert score["data"][0]["score"] == pytest.approx(expected, abs=0.01)
    assert heard["text"] == reference.transcript(ENGLISH)
    assert "temperature" in refused["error"]["message"]
    assert "/v1/images/generations" in json.dumps(unknown)


def test_score(job, reference):
    job.jsonl({"query": QUERY, "document": document} for document in DOCUMENTS)
    job.run("--score", "-m", "reranker", "--input-prompts=in.jsonl", "--results-file=out.jsonl")
    expected = [reference.score(QUERY, document) for document in DOCUMENTS]
    assert [row["score"] for row in job.rows()] == pytest.approx(expected, abs=0.01)


def test_classify_into_a_workbook(job, reference):
    job.prompts(DOCUMENTS)
    job.run("--classify", "-m", "classifier", "--results-file=out.xlsx")
    header, *rows = openpyxl.load_workbook(job / "out.xlsx").active.values
    assert header[:4] == ("id", "prompt", "label", "probability")
    for document, row in zip(DOCUMENTS, rows, strict=True):
        chance, label = max(zip(reference.probabilities(document), LABELS, strict=True))
        assert row[2:4] == (label, pytest.approx(chance, abs=0.01))


def test_transcribe_and_a_torn_file_fails_alone(job, reference):
    (job / "torn.flac").write_bytes(ENGLISH.read_bytes()[:20])
    (job / "in.csv").write_text(f"audio\ntorn.flac\n{ENGLISH}\n")
    flags = ("--input-prompts=in.csv", "--results-file=out.jsonl")
    job.run("--transcribe", "-m", "whisper", *flags, status=1)
    torn, heard = job.rows()
    assert "audio" in torn["error"]
    assert (heard["text"], heard["language"]) == (reference.transcript(ENGLISH), "en")


async def test_map_on_the_asyncio_client(stack, reference):
    frame = pd.DataFrame({"word": ["first", "x " * 3000, "second"]}, index=[9, 4, 7])
    async with Client(stack.grpc, model="tiny") as client:
        done = await client.map(frame, template="{word}", lora="gamma", temperature=0, max_tokens=6)
        vectors = await client.map(["a cat"], task="embed", model="embedder")
    assert done["text"].dropna().to_dict() == {
        place: reference.text(frame["word"][place], 6, model="tiny", lora="gamma")
        for place in (9, 7)
    }
    assert "2048" in done["error"][4].replace(",", "")
    assert vectors[0]["embedding"] == pytest.approx(reference.embedding("a cat"), abs=1e-4)


def test_the_notebook(stack, tmp_path):
    shutil.copytree(REVIEWS.parent, tmp_path / "prompts")
    (folder := tmp_path / "examples").mkdir()
    source = (ROOT / "examples" / "dataframe.ipynb").read_text()
    notebook = nbformat.reads(source.replace("localhost:8001", stack.grpc), 4)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    _, first, mapped, counted = (cell.outputs for cell in notebook.cells if "outputs" in cell)
    assert first[0].text == " five, six, seven\n"
    assert "10 rows in" in "".join(output.get("text", "") for output in mapped)
    assert "r-110" in mapped[-1].data["text/html"]
    assert sum(map(int, re.findall(r"tive': (\d+)", counted[0].text))) == 10


@pytest.mark.extended
def test_the_dask_example(stack, tmp_path):
    example = [sys.executable, ROOT / "examples" / "partitions.py"]
    subprocess.run([*example, REVIEWS, tmp_path / "labels", "-u", stack.grpc], check=True)
    assert len(list((tmp_path / "labels").iterdir())) == 2
    labels = pd.read_parquet(tmp_path / "labels")
    assert list(labels["id"]) == list(pd.read_csv(REVIEWS)["id"])
    assert set(labels["text"]) <= {"positive", "negative"}


@pytest.mark.extended
def test_the_first_example_of_the_docs(stack):
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/dataframes.md").read_text(), re.S)
    source = source.replace("SyncClient()", f"SyncClient({stack.grpc!r})")
    source += "assert len(done) == 10 and done.text.notna().all() and done.error.isna().all()"
    subprocess.run([sys.executable, "-c", source], cwd=ROOT, check=True)
