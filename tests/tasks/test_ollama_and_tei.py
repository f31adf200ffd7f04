"""Ollama's API through its own client, and the bodies of text-embeddings-inference."""

import json
import math

import ollama
import pytest

from tests.gateway.samples import png
from tests.support.families import THOUGHT

GREEDY = {"temperature": 0, "num_predict": 8}
CHAT = [{"role": "user", "content": "Name a colour."}]
TEXTS = ["Cats purr.", "Oslo is in Norway."]


@pytest.fixture(scope="module")
def client(gateway):
    return ollama.Client(gateway.url, trust_env=False)


def test_a_prompt_gets_the_template_unless_it_is_raw(client, reference):
    answer = client.generate("alpha", CHAT[0]["content"], system="Be brief.", options=GREEDY)
    told = [{"role": "system", "content": "Be brief."}, *CHAT]
    assert answer.response == reference.text(told, 8, lora="alpha")
    *parts, last = client.generate("vllm_model", "One, two,", raw=True, stream=True, options=GREEDY)
    assert "".join(each.response for each in parts) == reference.text("One, two,", 8)
    assert (last.done_reason, last.eval_count) == ("length", 8)
    assert 0 < last.eval_duration < last.total_duration


def test_formats_pictures_thoughts_and_logprobs(client):
    schema = {"type": "object", "properties": {"colour": {"enum": ["red"]}}, "required": ["colour"]}
    answer = client.chat("vllm_model", CHAT, format=schema, options={"temperature": 0})
    assert json.loads(answer.message.content) == {"colour": "red"}
    asked = {"role": "user", "content": "What colour is this?", "images": [png("blue")]}
    assert "blue" in client.chat("vision", [asked], options=GREEDY).message.content.lower()
    assert client.chat("thinker", CHAT, think=True).message.thinking.strip() == THOUGHT
    answer = client.chat("vllm_model", CHAT, logprobs=True, top_logprobs=2, options=GREEDY)
    assert answer.logprobs[0].top_logprobs[0].token == answer.logprobs[0].token


def test_what_the_server_has(client, gateway):
    assert {"vllm_model", "alpha", "embedder"} <= {each.model for each in client.list().models}
    assert {each.model: each.context_length for each in client.ps().models}["tiny"] == 2048
    assert client.show("vision:latest").capabilities == ["completion", "tools", "vision"]
    assert client.show("embedder").capabilities == ["embedding"]
    assert client.generate("tiny").done_reason == client.chat("tiny").done_reason == "load"
    assert gateway.http.get("/api/version").json()["version"].count(".") == 2


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"options": {"mirostat": 2}}, 400, "options.mirostat is not supported"),
        ({"options": {"temperatur": 1}}, 400, "options.temperatur"),
        ({"options": {"top_p": 7}}, 400, "options.top_p"),
        ({"options": {"repeat_last_n": 64, "repeat_penalty": 1.1}}, 400, "options.repeat_last_n"),
        ({"suffix": "}"}, 400, "suffix"),
        ({"context": [1, 2]}, 400, "context"),
        ({"prompt": "", "keep_alive": 0}, 400, "keep_alive"),
        ({"model": "tinny"}, 404, "did you mean 'tiny'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, fields, status, named):
    with pytest.raises(ollama.ResponseError, match=named) as refusal:
        list(client.generate(**{"model": "tiny", "prompt": "a", "stream": True} | fields))
    assert refusal.value.status_code == status


def test_embeddings_in_both_dialects(client, gateway, reference):
    exact = [pytest.approx(reference.embedding(each), abs=1e-4) for each in TEXTS]
    assert (
        client.embed("embedder", TEXTS).embeddings == gateway.json("/embed", inputs=TEXTS) == exact
    )
    assert client.embeddings("embedder", TEXTS[0]).embedding == exact[0]
    assert math.hypot(*gateway.json("/embed", inputs=TEXTS[0], normalize=False)[0]) > 2
    long = "word " * 2000
    assert client.embed("embedder", long).embeddings == gateway.json(
        "/embed", inputs=long, truncate=True
    )
    assert gateway.post("/embed", inputs=long).json()["error_type"] == "Validation"


def test_rerank_takes_both_bodies(gateway, reference):
    query = "Where is Oslo?"
    logit = reference.score(query, TEXTS[1])
    best, _ = gateway.json("/rerank", query=query, texts=TEXTS, return_text=True)
    score = pytest.approx(1 / (1 + math.exp(-logit)), abs=1e-4)
    assert best == {"index": 1, "score": score, "text": TEXTS[1]}
    best, _ = gateway.json("/rerank", query=query, texts=TEXTS, raw_scores=True)
    assert best == {"index": 1, "score": pytest.approx(logit, abs=1e-3)}
    assert gateway.json("/rerank", query=query, documents=TEXTS)["results"][0]["index"] == 1
