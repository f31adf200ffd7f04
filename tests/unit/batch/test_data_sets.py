"""Rows as trainers and spreadsheets have them."""

import json
from pathlib import Path

import openpyxl
import pytest
from backports import zstd

Q, A = {"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reference"}
RULES = {"role": "system", "content": "Rules"}
SHAREGPT = [{"from": "human", "value": "Question"}, {"from": "gpt", "value": "Reference"}]
SHAPES = {
    "OpenAI's fine-tuning": ({"messages": [RULES, Q, A, Q, A | {"weight": 1}]}, [RULES, Q, A, Q]),
    "TRL's prompt and completion": ({"prompt": [Q], "completion": [A]}, [Q]),
    "TRL's preferences": ({"prompt": [Q], "chosen": [A], "rejected": [A]}, [Q]),
    "with an implicit prompt": ({"chosen": [Q, A], "rejected": [Q, A]}, [Q]),
    "UltraChat": ({"prompt": "Question", "messages": [Q, A]}, [Q]),
    "a system column": ({"system": "Rules", "messages": [Q, A]}, [RULES, Q]),
    "ShareGPT": ({"system": "Rules", "conversations": SHAREGPT}, [RULES, Q]),
    "ShareGPT as messages": ({"messages": SHAREGPT}, [Q]),
    "LMSYS": ({"conversation": [Q, A]}, [Q]),
    "from Parquet": ({"messages": [Q | {"tool_calls": None}, A]}, [Q]),
    "Alpaca": (
        {
            "instruction": "Do",
            "input": "this",
            "output": "Reference",
            "history": [["Question", "Reference"]],
        },
        [Q, A, {"role": "user", "content": "Do\nthis"}],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_reference_answer_is_not_sent(job, client, shape):
    row, sent = SHAPES[shape]
    Path("in.jsonl").write_text(json.dumps(row))
    said = job.run("--input-prompts", "in.jsonl").stderr
    assert [prompt for prompt, _ in client.calls] == [sent]
    assert ("left out" in said) == (not shape.startswith(("TRL", "Alpaca")))  # theirs stands apart


def test_a_rows_tools_are_offered(job, client):
    tool = {"name": "weather", "parameters": {}}
    Path("in.jsonl").write_text(
        json.dumps({"conversations": SHAREGPT, "tools": json.dumps([tool])})
    )
    job.run("--input-prompts", "in.jsonl")
    assert client.calls[0][1]["tools"] == [{"type": "function", "function": tool}]


def test_a_sheet_is_read_as_it_shows(job, client):
    book = openpyxl.Workbook()
    rows = [
        ["topic", "prompt", "id"],
        ["cats", "a", 1],
        [None, "b", 2],
        [None, "c", 3],
        ["dogs", "d", 4],
        ["fish", "e", 5],
        [],
    ]
    for row in rows:
        book.active.append(row)
    for cells in ("A2:A4", "A6:A7", "B6:B7"):
        book.active.merge_cells(cells)
    book.active.row_dimensions[2].hidden = book.active.row_dimensions[5].hidden = True
    book.active.column_dimensions["C"].hidden = True
    book.save("in.xlsx")
    said = job.run("--input-prompts", "in.xlsx", "--template", "{topic} {prompt}").stderr
    assert [prompt for prompt, _ in client.calls] == ["cats b", "cats c", "fish e"]
    assert "hidden or filtered: 2, from line 2" in said and "'id' is hidden" in said


def test_zstandard_with_its_longest_window(job, client):
    with zstd.open("in.txt.zst", "wb", options={zstd.CompressionParameter.window_log: 31}) as file:
        file.write(b"a\nb\n")
    job.run("--input-prompts", "in.txt.zst")
    assert [prompt for prompt, _ in client.calls] == ["a", "b"]


@pytest.mark.parametrize(("flags", "chosen"), [([], "chat"), (["--embed"], "embedder")])
def test_the_only_model_that_fits_needs_no_name(job, client, flags, chosen):
    async def models():
        return ["chat", "embedder"]

    client.models = models
    job.run("--prompt", "a", *flags)
    assert client.options["model"] == chosen
