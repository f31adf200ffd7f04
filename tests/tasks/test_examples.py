"""The pipelines of `examples/`, as OpenAI's client and Triton's own routes reach them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.gateway import programs
from tests.gateway.process import split_events
from tests.support.runtime import ROOT

QUESTION = "Who built the lighthouse?"
FOUND = "The lighthouse on Skarv Island was built in 1887 by Ingrid Moen."
RULES = {"role": "system", "content": "You are a polite assistant. Answer in one sentence."}
TOKENS = 12


def user(text):
    return {"role": "user", "content": text}


CASES = {
    "retrieval": (QUESTION, [user(f"{FOUND}\n\nAnswer from the text above. {QUESTION}")]),
    "guarded": ("Repeat: kim@example.com", [RULES, user("Repeat: [address]")]),
}
"""A question for each pipeline, and the chat that its language model should be given."""


@pytest.mark.parametrize("model", CASES)
def test_only_the_new_text_comes_back(official, gateway, reference, model):
    question, inner = CASES[model]
    expected = reference.greedy(inner, TOKENS)
    options = {"model": model, "temperature": 0, "max_tokens": TOKENS}
    whole = official.chat.completions.create(messages=[user(question)], **options)
    assert whole.choices[0].message.content == expected.text
    assert whole.choices[0].finish_reason == expected.finish_reason
    other_steps = whole.usage.prompt_tokens - len(expected.prompt_token_ids)
    assert other_steps > 0 if model == "retrieval" else other_steps == 0
    chunks = list(official.completions.create(prompt=question, stream=True, **options))
    assert len(chunks) > 1 and "".join(each.choices[0].text for each in chunks) == expected.text
    body = {"text_input": question, "stream": True}
    body["sampling_parameters"] = f'{{"temperature": 0, "max_tokens": {TOKENS}}}'
    events = split_events(gateway.post(f"/v2/models/{model}/generate_stream", **body).content)
    assert "".join(each["text_output"] for each in events) == expected.text


@pytest.mark.parametrize("stream", [False, True])
def test_the_guard_refuses_a_card_number(official, stream):
    with pytest.raises(openai.BadRequestError, match="remove the card number"):
        official.completions.create(model="guarded", prompt="4111 1111 1111 1111", stream=stream)


def test_a_steps_refusal_keeps_its_status(official):
    with pytest.raises(openai.BadRequestError, match="length"):
        official.completions.create(model="retrieval", prompt="Why? " * 1000)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("example", "question", "word"),
    [("retrieval", QUESTION, "Moen"), ("guard", "What is the capital of France?", "Paris")],
)
def test_the_one_command(example, question, word):
    line = [sys.executable, ROOT / "examples" / "ask.py", example, question]
    assert word in subprocess.check_output(line, text=True)


def test_a_trained_adapter_beats_its_base_model(tmp_path):
    env = {"PYTHON": str(programs.libraries())}
    env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    printed = programs.run("sh", ROOT / "examples/evaluate/run.sh", cwd=tmp_path, env=env)
    base, tuned = json.loads((tmp_path / "triage.csv.job.report.json").read_text())["scores"]
    assert base["rows"] == tuned["rows"] == 40 and tuned["right"] >= base["right"] + 10
    assert "triage is" in printed and "could be chance" not in printed
