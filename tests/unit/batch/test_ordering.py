"""Rows run in a better order, identical ones once, and the results are those of the given order."""

import itertools
import random

import pytest

from tests.batch.support import SEPARATOR
from tests.support.scripted_engine import answer
from tests.unit.batch.support import kill_at_every_point
from triton_vllm_client.batch.running.ordering import Likeness, in_order

OUT = ("--input-prompts=in.jsonl", "--results-file=out.jsonl", "--max-tokens=2")
DOCUMENTS = [f"{name} " * 60 for name in ("alpha", "beta", "gamma", "delta")]


def joined(questions=3):
    rows = [{"document": d, "question": f"q{n}"} for d in DOCUMENTS for n in range(questions)] * 2
    return random.Random(0).sample(rows, len(rows))


def asked(client):
    return [prompt for prompt, _ in client.calls]


def test_a_document_is_read_in_one_run_and_an_identical_row_asked_once(job, client):
    job.jsonl(rows := joined())
    done = job.run(*OUT, "--template={document}{question}", "--temperature=0")
    assert len(asked(client)) == 12
    assert len(list(itertools.groupby(asked(client), lambda prompt: prompt[:4]))) == 4
    texts = [answer(row["document"] + row["question"], 2, None) for row in rows]
    assert [(row["question"], row["text"]) for row in job.rows()] == [
        (row["question"], text) for row, text in zip(rows, texts, strict=True)
    ]
    assert "Saved: 12 rows took the answer of an identical one" in done.stderr
    assert "less to read" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "own", "calls"),
    [
        (["--temperature=0.5"], {}, 2),
        (['--sampling-parameters={"seed": 1}'], {}, 1),
        (['--sampling-parameters={"seed": -1}'], {}, 2),
        (['--sampling-parameters={"seed": 1}'], {"sampling_parameters": {"seed": 2}}, 2),
        (["--temperature=0"], {"sampling_parameters": {"lora_name": "gamma"}}, 2),
        (["--temperature=0"], {"note": "not sent"}, 1),
        (["--temperature=0", "--iterations=2"], {}, 2),
        (["--temperature=0", "--chat"], {"image": "data:image/png;base64,AA=="}, 2),
    ],
)
def test_only_rows_with_one_fixed_answer_are_identical(job, client, flags, own, calls):
    job.jsonl([{"prompt": "a"}, {"prompt": "a"} | own])
    job.run(*OUT, *flags)
    assert len(client.calls) == calls


def test_an_embedding_is_fixed(job, client):
    job.prompts("aba")
    job.run("--embed", "-m", "embedder", "--results-file=out.jsonl")
    assert asked(client) == ["a", "b"] and len(job.rows()) == 3


def test_a_note_says_what_swapping_columns_would_save(job):
    job.jsonl(joined(questions=5))
    note = (
        "if --template had '{document}' before '{question}', the server would have about 79% less"
    )
    assert note in job.run(*OUT, "--template=Q: {question} {document}").stderr


def test_a_reordered_job_is_exact_through_a_kill_at_any_point(job):
    job.jsonl(joined(questions=1))
    flags = ("--input-prompts=in.jsonl", "--template={document}{question}", "--temperature=0")
    pairs = kill_at_every_point(job, "out.txt", *flags, "--max-tokens=2", "--resume")
    prompts = [row["document"] + row["question"] for row in joined(questions=1)]
    [ended] = {ended.decode() for _, ended in pairs}
    assert ended.split(SEPARATOR)[:-1] == [each + answer(each, 2, None) for each in prompts]


@pytest.mark.parametrize("seed", range(20))
def test_every_row_runs_once_and_only_a_window_is_read_ahead(seed):
    draw, read = random.Random(seed), []
    system = b"s" * draw.choice([0, 500])
    likes = [Likeness(system + draw.randbytes(draw.choice([9, 300]))) for _ in range(200)]

    def rows():
        for row in range(200):
            read.append(row)
            yield row

    for place, [row] in enumerate(in_order(rows(), likes.__getitem__, 32)):
        assert row == place and len(read) <= place + 32  # they are unrelated
    likes = [
        Likeness(each.beginning, each.beginning[-1:]) for each in draw.choices(likes[:9], k=200)
    ]
    found = list(in_order(range(200), likes.__getitem__, 32))
    assert sorted(itertools.chain(*found)) == list(range(200)) and len(found) <= 7 * 9
    assert all(len({likes[row].identity for row in alike}) == 1 for alike in found)
