"""Reranking and classifying, on every way in, against transformers."""

import json
import math

import pytest

from tests.support.weights import LABELS
from triton_vllm_client import InvalidArgumentError, Reason

QUERY = "Where is Oslo?"
DOCUMENTS = ["Cats purr when they are content.", "Oslo is the capital of Norway.", "Ørsted, 東京"]
LONG = "Oslo lies at the end of a fjord. " * 200
TEXTS = ["I was charged twice.", "The parcel never came."]


def close_to(expected):
    return pytest.approx(expected, abs=0.01)


@pytest.fixture
def scores(reference):
    return [reference.score(QUERY, document) for document in DOCUMENTS]


def logit(score):
    """Of a score from 0 to 1, as Cohere's routes give."""
    return math.log(score / (1 - score))


def by_place(results):
    assert results == sorted(results, key=lambda each: -each["relevance_score"])
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_reranking(gateway, scores, path):
    reply = gateway.json(path, query=QUERY, documents=DOCUMENTS, top_n=None)
    given = by_place(reply["results"])
    logits = given if path == "/rerank" else list(map(logit, given))
    assert (reply["model"], logits) == ("reranker", close_to(scores))
    wrapped = [{"text": document} for document in DOCUMENTS]
    (best,) = gateway.json(path, query=QUERY, documents=wrapped, top_n=1)["results"]
    assert best["document"]["text"] == DOCUMENTS[1]


@pytest.mark.parametrize("path", ["/score", "/v1/score"])
def test_scoring(gateway, scores, path):
    reply = gateway.json(path, model="reranker", text_1=QUERY, text_2=DOCUMENTS)
    assert [each["score"] for each in reply["data"]] == close_to(scores)


async def test_reranking_by_the_sdk_and_by_tensors(sdk, plain, scores):
    ranking = await sdk.rerank(QUERY, DOCUMENTS, model="reranker", top_n=2)
    assert [each.score for each in ranking.results] == close_to(sorted(scores)[:0:-1])
    assert ranking.results[0].index == 1
    body = {"query": QUERY, "documents": DOCUMENTS}
    call = await plain.ask(model="reranker", rerank_request=body, return_num_input_tokens=True)
    assert by_place(json.loads(call.text)["results"]) == close_to(scores)
    assert call.column("num_input_tokens") == [[ranking.prompt_tokens]]


async def test_a_long_document_is_cut_only_on_request_or_by_coheres_rule(sdk, gateway, reference):
    with pytest.raises(InvalidArgumentError, match="512") as raised:
        await sdk.rerank(QUERY, [LONG], model="reranker")
    assert raised.value.reason == Reason.CONTEXT_LENGTH
    expected = close_to(reference.score(QUERY, LONG))
    cut = await sdk.rerank(QUERY, [LONG], model="reranker", truncate_prompt_tokens=512)
    assert cut.results[0].score == expected
    reply = gateway.json("/v2/rerank", query=QUERY, documents=[LONG], max_tokens_per_doc=4096)
    assert logit(reply["results"][0]["relevance_score"]) == expected


async def test_many_documents_keep_their_places(sdk, scores):
    ranking = await sdk.rerank(QUERY, DOCUMENTS * 20, model="reranker")
    assert {each.index: each.score for each in ranking.results} == close_to(
        dict(enumerate(scores * 20))
    )


async def test_classifying(gateway, sdk, plain, reference):
    expected = [reference.probabilities(text) for text in TEXTS]
    labels = [LABELS[each.index(max(each))] for each in expected]
    call = await plain.ask(model="classifier", classify_request={"input": TEXTS})
    for reply in (gateway.json("/classify", input=TEXTS), json.loads(call.text)):
        assert [each["probs"] for each in reply["data"]] == list(map(close_to, expected))
        assert [each["label"] for each in reply["data"]] == labels
    raw = gateway.json("/pooling", model="classifier", input=TEXTS[0])
    assert raw["data"][0]["data"] == close_to(expected[0])
    one = await sdk.classify(TEXTS[1], model="classifier")
    assert (one.label, one.probability) == (labels[1], close_to(max(expected[1])))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"documents": []}, "documents must not be empty"),
        ({"documents": ["a"] * 4097}, "the limit is 4096"),
        ({"documents": ["a"] * 100, "query": "a " * 100_000}, "max_prompt_bytes"),
        ({"documents": [1]}, "documents"),
        ({"documents": ["a"], "query": None}, "query"),
        ({"documents": ["a"], "top_n": -1}, "top_n"),
    ],
)
def test_bad_rerank_requests_are_named(gateway, body, words):
    reply = gateway.post("/v1/rerank", **{"query": QUERY} | body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("model", "does", "path"),
    [
        ("vllm_model", "generates text", "/v1/rerank"),
        ("embedder", "makes embeddings", "/score"),
        ("classifier", "classifies text", "/rerank"),
        ("reranker", "ranks documents", "/v1/embeddings"),
        ("reranker", "ranks documents", "/generate"),
        ("whisper", "transcribes speech", "/v1/chat/completions"),
        ("tiny", "generates text", "/classify"),
    ],
)
def test_a_model_of_another_task_says_what_it_does(gateway, model, does, path):
    reply = gateway.post(path, model=model, prompt="a")
    assert reply.status_code == 400 and f"this model {does}" in reply.json()["error"]["message"]


async def test_a_refusal_by_tensors_is_a_coded_error(plain):
    call = await plain.ask(model="reranker", rerank_request={"query": QUERY})
    assert call.error.startswith("INVALID_ARGUMENT") and "documents" in call.error
