"""TensorRT-LLM's simple API."""

import pytest

from tests.gateway.samples import COUNTED, COUNTING
from triton_vllm_client import Client

GREEDY = {"prompt": COUNTING, "temperature": 0}


def test_whole_is_exactly_the_answer(gateway):
    assert gateway.json("/generate", **GREEDY, max_tokens=5) == {"text": COUNTED}


@pytest.mark.parametrize("switch", ["streaming", "stream"])
def test_streamed_is_the_bare_text(gateway, switch):
    reply = gateway.post("/generate", **GREEDY, max_tokens=5, **{switch: True})
    assert reply.content == COUNTED.encode()
    assert reply.headers["content-type"] == "text/plain; charset=utf-8"


def test_a_stream_keeps_split_characters_whole(gateway, reference):
    body = {"model": "gamma", "prompt": "abc", "max_tokens": 64, "temperature": 0}
    with gateway.stream("/generate", **body, streaming=True) as pieces:
        text = b"".join(pieces).decode()
    assert text == reference.text("abc", 64, model="tiny", lora="gamma")
    assert not text.isascii()


def test_a_first_token_that_ends_the_request_gives_an_empty_text(gateway):
    body = {"model": "tiny", "prompt": "a", "logit_bias": {"1": 100}}
    assert gateway.json("/generate", **body) == {"text": ""}
    streamed = gateway.post("/generate", **body, streaming=True)
    assert (streamed.status_code, streamed.content) == (200, b"")


@pytest.mark.parametrize(
    "fields", [{"stop": " seven", "max_tokens": 64}, {"stop": [" seven"], "max_tokens": "64"}]
)
async def test_the_same_fields_give_the_same_text_over_grpc(gateway, stack, fields):
    async with Client(stack.grpc) as sdk:
        direct = await sdk.generate(COUNTING, temperature=0, sampling=fields)
    assert gateway.json("/generate", **GREEDY, **fields)["text"] == direct.text == " five, six,"


def test_tensorrt_llm_names_are_honoured(gateway, reference):
    def text(**fields):
        return gateway.json("/generate", **GREEDY | fields)["text"]

    comma = reference.token_ids(",")[0]
    assert text(max_new_tokens=3) == " five, six"
    assert text(stop_words=[" six"]) == " five,"
    assert text(end_id=comma) == " five"
    assert text(end_id=comma, min_length=2, max_tokens=4) != " five"
    assert " five" not in text(bad_words=["five"], max_tokens=2)
    assert text(temperature=2, random_seed=1) == text(temperature=2, seed=1) != text()
    assert text(temperature=2, runtime_top_k=1, max_tokens=5) == COUNTED


@pytest.mark.parametrize("streaming", [False, True])
def test_beam_search_returns_the_best_beam(gateway, streaming):
    body = {"prompt": "The weather", "max_tokens": 4}
    beams = gateway.json("/v1/completions", **body, use_beam_search=True, n=3, temperature=0)
    reply = gateway.post("/generate", **body, beam_width=3, streaming=streaming)
    assert (reply.text if streaming else reply.json()["text"]) == beams["choices"][0]["text"]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_prompt_beyond_the_context_is_a_400_that_names_the_limit(gateway, streaming):
    reply = gateway.post("/generate", prompt="word " * 3000, streaming=streaming)
    assert (reply.status_code, "2048" in reply.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize("fields", [{"model": "nobody"}, {"lora_name": "nobody"}])
def test_an_unknown_adapter_is_a_404(gateway, fields):
    assert gateway.post("/generate", **GREEDY, **fields).status_code == 404


def test_stats_follow_the_engine(gateway, stack):
    def tiny():
        return gateway.http.get("/stats").json()["models"]["tiny"]

    before = tiny()
    gateway.json("/generate", model="tiny", prompt="a", max_tokens=7, ignore_eos=True)
    assert tiny()["generated_tokens"] >= before["generated_tokens"] + 7
    assert (before["state"], before["replicas"]) == ("serving", {stack.grpc: "serving"})
    assert gateway.http.get("/health").status_code == 200
