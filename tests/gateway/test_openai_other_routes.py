import base64
import gzip
import json
import struct

import anthropic
import openai
import pytest

from tests.gateway.process import Gateway
from tests.gateway.samples import CITY, COUNTED, COUNTING, QUESTION
from tests.support.stack import MODEL_NAMES, PIPELINES
from tests.support.weights import SMOLLM

TEXTS = ["a cat sat on the mat", "interest rates rose"]


@pytest.fixture(scope="module")
def claude(gateway):
    with anthropic.Anthropic(base_url=gateway.url, api_key="unused", max_retries=0) as official:
        yield official


def test_models_lists_every_name_and_no_path(client):
    cards = {card.id: card for card in client.models.list()}
    models, adapters = (
        {*MODEL_NAMES, *PIPELINES},
        {"alpha", "beta", "gamma", "delta"},
    )

    assert cards.keys() == models | adapters | {"gpt-4", "tuned"}
    assert (cards["tiny"].root, cards["tiny"].parent, cards["gamma"].parent) == (
        "tiny",
        None,
        "tiny",
    )
    assert not any(card.root.startswith("/") for card in cards.values())
    assert client.models.retrieve("alpha") == cards["alpha"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("some/other")


def test_embeddings_keep_their_order_in_both_encodings(client, reference):
    floats, encoded = (
        client.embeddings.create(model="embedder", input=TEXTS, encoding_format=form)
        for form in ("float", "base64")
    )
    assert floats.model == "embedder"
    for text, plain, packed in zip(TEXTS, floats.data, encoded.data, strict=True):
        assert plain.embedding == pytest.approx(reference.embedding(text), abs=1e-3)
        unpacked = struct.unpack("<384f", base64.b64decode(packed.embedding))
        assert unpacked == pytest.approx(plain.embedding, abs=1e-6)


def test_a_request_without_a_model_gets_one_that_fits(gateway):
    assert gateway.json("/v1/embeddings", input="a")["model"] == "embedder"
    assert gateway.json("/v1/completions", prompt="a", max_tokens=1)["model"] == "vllm_model"


def test_a_model_for_the_other_task_is_refused(client):
    with pytest.raises(openai.BadRequestError, match="this model generates text"):
        client.embeddings.create(model="tiny", input="a")
    with pytest.raises(openai.BadRequestError, match="this model makes embeddings"):
        client.completions.create(model="embedder", prompt="a")


def test_tokenize_and_detokenize(gateway, reference):
    tokens = gateway.json("/tokenize", model="alpha", prompt=COUNTING)["tokens"]
    assert tokens == reference.token_ids(COUNTING)
    assert gateway.json("/detokenize", tokens=tokens)["prompt"] == COUNTING
    assert gateway.json("/tokenize", messages=QUESTION)["tokens"] == reference.token_ids(QUESTION)


@pytest.mark.parametrize(("model", "lora"), [("gpt-4", None), ("beta", "beta")])
def test_responses_whole_and_streamed(client, reference, model, lora):
    fields = {"model": model, "input": QUESTION, "max_output_tokens": 16, "temperature": 0}
    whole = client.responses.create(**fields)
    events = list(client.responses.create(stream=True, **fields))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")

    assert whole.output_text == text == reference.text(QUESTION, 16, lora=lora)
    assert {whole.model, events[0].response.model, events[-1].response.model} == {
        lora or "vllm_model"
    }


def test_a_response_that_was_not_to_be_stored_is_unknown(client):
    first = client.responses.create(model="tiny", input="a", max_output_tokens=1, store=False)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(model="tiny", input="b", previous_response_id=first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)


@pytest.mark.parametrize(("model", "lora"), [("vllm_model", None), ("alpha", "alpha")])
def test_anthropic_messages_whole_and_streamed(claude, reference, model, lora):
    fields = {"model": model, "messages": QUESTION, "max_tokens": 16}
    whole = claude.messages.create(**fields, extra_body={"temperature": 0})
    with claude.messages.stream(**fields, extra_body={"temperature": 0}) as stream:
        streamed = stream.get_final_message()

    expected = reference.text(QUESTION, 16, lora=lora)
    assert whole.content[0].text == streamed.content[0].text == expected
    assert whole.model == streamed.model == model


def test_forced_tools_in_responses_and_messages(client, claude):
    (call,) = client.responses.create(
        model="vllm_model",
        input=QUESTION,
        tools=[{"type": "function", "name": "clock"}],
        tool_choice={"type": "function", "name": "clock"},
        temperature=0,
        max_output_tokens=60,
    ).output
    assert (call.name, call.arguments) == ("clock", "{}")
    (use,) = claude.messages.create(
        model="vllm_model",
        messages=QUESTION,
        tools=[{"name": "weather", "input_schema": CITY}],
        tool_choice={"type": "tool", "name": "weather"},
        max_tokens=60,
        extra_body={"temperature": 0},
    ).content
    assert (use.name, use.input) == ("weather", {"city": "Paris"})


@pytest.mark.parametrize(
    ("fields", "status", "kind"),
    [
        ({"model": "nobody"}, 404, "not_found_error"),
        ({"messages": "text"}, 400, "invalid_request_error"),
        ({"max_tokens": 5000, "stream": True}, 400, "invalid_request_error"),
    ],
)
def test_anthropic_errors_have_anthropics_shape(gateway, fields, status, kind):
    body = {"model": "tiny", "messages": QUESTION, "max_tokens": 1} | fields
    reply = gateway.post("/v1/messages", **body)
    assert reply.status_code == status
    assert (reply.json()["type"], reply.json()["error"]["type"]) == ("error", kind)


def test_the_request_id_reaches_the_reply(gateway):
    body = {"model": "tiny", "prompt": "a", "max_tokens": 1}
    reply = gateway.http.post("/v1/completions", json=body, headers={"X-Request-Id": "order-17"})
    assert (reply.headers["x-request-id"], reply.json()["id"]) == ("order-17", "cmpl-order-17")


def test_a_default_output_length_yields_to_the_caller_and_the_context(stack):
    flags = ("--default-max-tokens", 20, "--model", "tiny", "--fallback-model", "gamma")
    with Gateway(stack.grpc, *flags) as gateway:

        def length(path, **body):
            usage = gateway.json(path, temperature=0, **body)["usage"]
            return usage.get("completion_tokens") or usage["output_tokens"]

        assert length("/v1/chat/completions", messages=QUESTION) == 20
        assert length("/v1/chat/completions", messages=QUESTION, max_completion_tokens=30) == 30
        assert length("/v1/responses", input="a") == 20
        assert length("/v1/completions", prompt="a") == 20
        assert length("/v1/completions", prompt=[5] * 2040) == 8
        assert length("/worker_generate", prompt="a") == 20
        assert gateway.post("/v1/completions").status_code == 400
        assert gateway.json("/v1/completions", model="davinci", prompt="a")["model"] == "gamma"


def test_a_packed_body_that_names_the_hugging_face_id_is_answered(gateway):
    body = {"model": SMOLLM, "prompt": COUNTING, "max_tokens": 5, "temperature": 0}
    packed = {"content": gzip.compress(json.dumps(body).encode())}
    reply = gateway.http.post("/v1/completions", **packed, headers={"Content-Encoding": "gzip"})
    assert (reply.json()["model"], reply.json()["choices"][0]["text"]) == (SMOLLM, COUNTED)


@pytest.mark.parametrize("tier", ["flex", "auto", "default", "priority"])
def test_every_service_tier_is_answered(gateway, tier):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    bodies = {
        "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
        "/v1/chat/completions": chat,
        "/v1/responses": {"input": "Hi", "max_output_tokens": 1},
        "/v1/messages": chat | {"service_tier": "standard_only" if tier == "default" else tier},
    }
    for path, body in bodies.items():
        assert gateway.json(path, **{"model": "tiny", "service_tier": tier} | body)["usage"]
