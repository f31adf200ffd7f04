"""Real vLLM, against transformers' answers."""

import json

import pytest
from PIL import Image

from tests.batch.support import SEPARATOR, Folder
from tests.support.families import TOOLS
from tests.support.runtime import ROOT
from tests.support.server import Server, tiny
from tests.support.waiting import wait_until

GREEDY = ("--temperature=0", "--results-file=out.jsonl")
COUNTING = "one, two, three, four,"


@pytest.fixture
def job(tmp_path, stack):
    return Folder(tmp_path, stack.grpc)


@pytest.mark.parametrize("mode", [(), ("-s",)])
def test_the_text_format_holds_the_greedy_text(job, reference, mode):
    job.prompts([COUNTING])
    job.run("--temperature=0", "--max-tokens=6", *mode)
    assert (job / "results.txt").read_text() == COUNTING + reference.text(COUNTING, 6) + SEPARATOR


def test_a_rows_tools_are_shown_and_its_calls_stay_in_the_text(job):
    chat = {"messages": [{"role": "user", "content": "How is Oslo?"}]}
    (job / "in.jsonl").write_text(f"{json.dumps(chat)}\n{json.dumps(chat | {'tools': TOOLS})}")
    job.run("--input-prompts=in.jsonl", "-m", "thinker", *GREEDY)
    without, shown = job.rows("out.jsonl")
    assert shown["usage"]["prompt_tokens"] > without["usage"]["prompt_tokens"]
    assert "<tool_call>" in shown["text"] and "Oslo" in shown["text"]


def test_each_compared_adapter_gives_its_own_text(job, reference):
    prompts = job.prompts(["first", "second"])
    job.run(*GREEDY, "-m", "tiny", "-l", "gamma", "-l", "delta", "--max-tokens=80")
    assert [row["text"] for row in job.rows()] == [
        reference.text(prompt, 80, model="tiny", lora=lora)
        for prompt in prompts
        for lora in (None, "gamma", "delta")
    ]


def test_beams_and_logprobs_are_written_in_full(job, reference):
    settings = [{"use_beam_search": True, "n": 2}, {"logprobs": 0}]
    job.jsonl({"prompt": "a", "sampling_parameters": own} for own in settings)
    job.run(*GREEDY, "--input-prompts=in.jsonl", "-m", "tiny", "--max-tokens=20")
    beams, [scored] = (row["choices"] for row in job.rows())
    assert len({tuple(beam["token_ids"]) for beam in beams}) == 2
    assert scored["text"] == reference.text("a", 20, model="tiny")
    assert [list(map(int, step)) for step in scored["logprobs"]] == [
        [token] for token in scored["token_ids"]
    ]


def test_chat_uses_the_template_and_a_dry_run_counts_its_tokens(job, reference):
    job.prompts(["Hi"])
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    job.run(*GREEDY, "--system=Be brief.", "--max-tokens=4")
    [row] = job.rows()
    assert row["text"] == reference.text(messages, 4)
    count = len(reference.token_ids(messages))
    shown = job.run("--system=Be brief.", "--dry-run").stdout
    assert f": {count} tokens\n<|im_start|>system\nBe brief." in shown


def test_the_sample_reviews_are_classified_into_the_sample_schema(job):
    samples = ROOT / "prompts"
    job.run(
        *("--input-prompts", samples / "reviews.csv", "--results-file=out.csv", "--limit=2"),
        *("--json-schema", samples / "review-schema.json", "--chat", "--temperature=0"),
        *("--template", "Classify this review as JSON: {review}"),
    )
    rows = job.rows("out.csv")
    assert [row["id"] for row in rows] == ["r-101", "r-102"]
    for row in rows:
        assert json.loads(row["text"])["sentiment"] == row["answer.sentiment"]
        assert row["answer.sentiment"] in ("positive", "negative")


def test_embed_writes_the_models_vectors(job, reference):
    prompts = job.prompts(["a cat", "the stock market"])
    job.run("--embed", "-m", "embedder", "--results-file=out.jsonl")
    for prompt, row in zip(prompts, job.rows(), strict=True):
        assert row["embedding"] == pytest.approx(reference.embedding(prompt), abs=1e-4)


def test_embed_truncates_a_long_text_on_request(job, reference):
    job.prompts(["cat " * 570])
    cut = '--sampling-parameters={"truncate_prompt_tokens": 256}'
    job.run("--embed", "-m", "embedder", "--results-file=out.jsonl", cut)
    [row] = job.rows()
    assert row["usage"]["prompt_tokens"] == 256
    assert row["embedding"] == pytest.approx(reference.embedding("cat " * 254), abs=1e-4)


def test_a_rows_picture_reaches_the_model(job):
    for colour in ("red", "blue"):
        Image.new("RGB", (64, 64), colour).save(job / f"{colour}.png")
    (job / "in.csv").write_text("image,prompt\nred.png,What colour?\nblue.png,What colour?\n")
    job.run(*GREEDY, "--input-prompts=in.csv", "-m", "vision", "--chat", "--max-tokens=8")
    red, blue = (row["text"].lower() for row in job.rows())
    assert "red" in red and "blue" in blue
    assert "needs --chat" in job.run("--input-prompts=in.csv", "-m", "vision", status=1).stderr


@pytest.mark.extended
def test_6000_rows_killed_twice_with_the_engine_killed_once(tmp_path, reference):
    flags = (*GREEDY, "--max-tokens=4", "--resume", "--concurrency=128")
    with Server({"vllm_model": tiny()}) as server:
        job = Folder(tmp_path, server.grpc)
        prompts = job.prompts([f"row {n}" for n in range(6000)])
        kept = []
        for rows in (500, 1500):
            with job.start(*flags):  # leaving the block sends SIGKILL
                job.wait_for_rows(rows)
            kept.append((job / "out.jsonl").read_bytes().rpartition(b"\n")[0])
            server.wait_until_serving()
        with job.start(*flags) as process:
            wait_until(lambda: server.status().open_requests and job.count() > 2500, "more rows")
            server.kill_engine()
            assert process.wait() == 0, job.log
        assert "The server is back" in job.log
    assert all(map((job / "out.jsonl").read_bytes().startswith, kept))
    rows = job.rows()
    assert [(row["id"], row["prompt"], row["error"]) for row in rows] == [
        (number, prompt, None) for number, prompt in enumerate(prompts)
    ]
    assert {row["usage"]["completion_tokens"] for row in rows} == {4}
    for row in rows[::300]:
        assert row["text"] == reference.text(row["prompt"], 4, model="tiny")


def test_a_chat_keeps_its_history(job, reference):
    chat, flags = (
        [{"role": "user", "content": "My name is Ada."}],
        ("--temperature=0", "--max-tokens=12"),
    )
    first = reference.text(chat, 12)
    chat += [{"role": "assistant", "content": first}, {"role": "user", "content": "Who am I?"}]
    done = job.run("--repl", *flags, input="My name is Ada.\nWho am I?\n")
    assert done.stdout == f"{first}\n{reference.text(chat, 12)}\n"


def test_a_chat_leaves_out_its_oldest_turns_when_the_context_is_full(job):
    done = job.run("--repl", "--model=tiny", "--max-tokens=2", input=("~" * 900 + "\n") * 3)
    assert done.stderr.count("2 old messages are left out") == 1
