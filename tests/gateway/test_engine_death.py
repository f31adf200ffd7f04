"""Relayed routes on a private real engine: a bare model, a full queue, and a kill."""

import json
import shutil

import anthropic
import openai
import pytest

from tests.gateway.process import Gateway, split_events
from tests.gateway.samples import DIALOGUE, QUESTION
from tests.support.server import Server, tiny
from tests.support.waiting import wait_until
from tests.support.weights import tiny_weights

LONG = 60_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    weights = shutil.copytree(tiny_weights(), tmp_path_factory.mktemp("bare") / "bare")
    (weights / "chat_template.jinja").unlink(missing_ok=True)
    config = json.loads((weights / "tokenizer_config.json").read_text())
    config.pop("chat_template", None)
    config.pop("model_max_length")
    (weights / "tokenizer_config.json").write_text(json.dumps(config))
    config = json.loads((weights / "config.json").read_text())
    config["max_position_embeddings"] = 65_536  # so that no stream ends before the kill
    (weights / "config.json").write_text(json.dumps(config))
    # `vllm serve` would lock its routes with this key. It means nothing to the relay.
    env = {"VLLM_API_KEY": "for vllm serve"}
    with Server({"vllm_model": tiny(model=weights, max_num_queued_reqs=8)}, env=env) as running:
        yield running


@pytest.fixture(scope="module")
def gateway(server):
    with Gateway(server.grpc) as running:
        yield running


def test_a_model_without_a_template_gets_the_plain_form(gateway):
    tokens = gateway.json("/tokenize", messages=DIALOGUE)["tokens"]
    assert tokens[0] == 0
    assert gateway.json("/detokenize", tokens=tokens[1:])["prompt"] == (
        "System: Answer briefly.\nUser: Name a colour.\nAssistant: Blue.\n"
        "User: Name another.\nAssistant:"
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("many", [{"n": 9}, {"prompt": ["a"] * 9}], ids=["choices", "prompts"])
def test_more_than_the_queue_holds_is_a_429(gateway, server, many, stream):
    reply = gateway.post(
        "/v1/completions", **{"prompt": "a", "max_tokens": 5000} | many, stream=stream
    )
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
    server.assert_idle()


def test_a_killed_engine_ends_relayed_streams_with_an_error(gateway, server, reference):
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0)
    claude = anthropic.Anthropic(base_url=gateway.url, api_key="unused", max_retries=0)
    streamed = {"model": "vllm_model", "stream": True, "extra_body": {"temperature": 0}}
    chat = streamed | {"messages": QUESTION, "max_tokens": LONG}
    streams = [
        client.chat.completions.create(**chat),
        client.responses.create(**streamed, input="a"),
        claude.messages.create(**chat),
    ]
    completion = {"prompt": "a", "max_tokens": LONG, "temperature": 0, "stream": True}
    with gateway.stream("/v1/completions", **completion) as pieces:
        server.kill_engine()
        *_, last_event = split_events(b"".join(pieces))

    assert last_event["error"]["code"] == 503  # and no [DONE] after it
    for stream in streams:
        with pytest.raises((openai.APIError, anthropic.APIError), match="the engine stopped"):
            list(stream)
    wait_until(lambda: gateway.http.get("/health").status_code == 503, "the health check to fail")
    wait_until(lambda: gateway.http.get("/health").status_code == 200, "a new engine", 600)
    reply = gateway.json("/v1/completions", prompt="a", max_tokens=8, temperature=0)
    assert reply["choices"][0]["text"] == reference.text("a", 8, model="tiny")
