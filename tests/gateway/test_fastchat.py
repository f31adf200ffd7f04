"""FastChat's worker protocol on real models."""

import base64
import struct
from itertools import pairwise

import pytest

from tests.gateway.fastchat_prompt import build_prompt
from tests.gateway.samples import COUNTED, COUNTING, DIALOGUE, QUESTION

GREEDY = {"model": "vllm_model", "prompt": COUNTING, "temperature": 0, "max_new_tokens": 5}


def test_the_whole_reply_is_the_last_frame_and_echoes_by_default(gateway):
    expected = {
        "text": COUNTING + COUNTED,
        "error_code": 0,
        "usage": {"prompt_tokens": 8, "completion_tokens": 5, "total_tokens": 13},
        "finish_reason": "length",
    }
    assert gateway.json("/worker_generate", **GREEDY) == gateway.frames(**GREEDY)[-1] == expected


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(["top_p", "top_k", "presence_penalty", "stop", "stop_token_ids", "logprobs"]),
        {"temperature": 1.5, "top_p": 0, "top_k": -1},
        {"stop": "", "max_new_tokens": "5", "request_id": "from another front end"},
        {"stop": [], "repetition_penalty": 1, "frequency_penalty": 0.0},
        {"stop": [", eight"], "max_new_tokens": None},
        {"use_beam_search": True, "best_of": 2},
    ],
    ids=str,
)
def test_null_empty_and_neutral_fields(gateway, fields):
    assert gateway.frames(**GREEDY | fields, echo=False)[-1]["text"] == COUNTED


def test_a_first_token_that_ends_the_request_gives_one_empty_frame(gateway, reference):
    (frame,) = gateway.frames(**GREEDY, echo=False, stop_token_ids=reference.token_ids(" five"))
    assert (frame["text"], frame["finish_reason"]) == ("", "stop")


def test_the_default_length_is_256(gateway):
    reply = gateway.json("/worker_generate", model="tiny", prompt="a", temperature=0)
    assert reply["usage"]["completion_tokens"] == 256


def test_frames_grow_and_never_show_the_end_of_turn_marker(gateway, reference):
    conv = gateway.json("/worker_get_conv_template", model="vllm_model")["conv"]
    assert conv["stop_str"] == "<|im_end|>"
    chat = {"prompt": build_prompt(conv, QUESTION), "stop": conv["stop_str"], "max_new_tokens": 40}
    *frames, last = gateway.frames(**GREEDY | chat, echo=False)

    assert (last["text"], last["finish_reason"]) == (reference.text(QUESTION, 40), "stop")
    assert {frame["finish_reason"] for frame in frames} == {None}
    assert all(later["text"].startswith(one["text"]) for one, later in pairwise([*frames, last]))


@pytest.mark.parametrize("messages", [QUESTION, DIALOGUE, DIALOGUE[1:]])
def test_fastchat_builds_the_prompt_that_the_models_template_does(gateway, reference, messages):
    conv = gateway.json("/worker_get_conv_template", model="alpha")["conv"]
    assert reference.token_ids(build_prompt(conv, messages)) == reference.token_ids(messages)


@pytest.mark.parametrize("messages", [QUESTION, DIALOGUE])
def test_a_chat_gets_one_bos_and_no_empty_system_turn(gateway, reference, messages):
    conv = gateway.json("/worker_get_conv_template", model="gamma")["conv"]
    body = {"model": "gamma", "prompt": build_prompt(conv, messages), "max_new_tokens": 32}
    expected = reference.greedy(messages, 32, model="tiny", lora="gamma")
    reply = gateway.json("/worker_generate", **GREEDY | body, echo=False)

    assert reply["text"] == expected.text
    count = gateway.json("/count_token", **body)["count"]
    assert count == reply["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)


def test_logprobs_cover_the_echo_and_the_answer(gateway, reference):
    logprobs = gateway.frames(**GREEDY, logprobs=1)[-1]["logprobs"]
    first, *scores = logprobs["token_logprobs"]

    assert first is None
    assert scores == pytest.approx(reference.prompt_logprobs(COUNTING + COUNTED)[1:], abs=0.01)
    assert "".join(logprobs["tokens"]) == COUNTING + COUNTED
    assert logprobs["text_offset"][:3] == [0, 3, 4]


def test_scoring(gateway, reference):
    reply = gateway.json("/worker_generate", **GREEDY | {"max_new_tokens": 0}, logprobs=1)
    assert (reply["text"], reply["usage"]["completion_tokens"]) == (COUNTING, 0)
    scores = reply["logprobs"]["token_logprobs"][1:]
    assert scores == pytest.approx(reference.prompt_logprobs(COUNTING)[1:], abs=0.01)


def test_embeddings(gateway, reference):
    texts = ["a cat sat on the mat", "interest rates rose"]
    floats, encoded = (
        gateway.json("/worker_get_embeddings", model="embedder", input=texts, encoding_format=form)
        for form in (None, "base64")
    )
    lengths = [len(reference.token_ids(text, model="embedder")) for text in texts]
    assert floats["token_num"] == sum(lengths)
    for text, plain, packed in zip(texts, floats["embedding"], encoded["embedding"], strict=True):
        assert plain == pytest.approx(reference.embedding(text), abs=1e-3)
        assert struct.unpack("<384f", base64.b64decode(packed)) == pytest.approx(plain, abs=1e-5)


def test_status_details_and_counts(gateway):
    status = gateway.http.post("/worker_get_status").json()
    assert {"vllm_model", "embedder", "alpha", "gpt-4"} < set(status["model_names"])
    assert (status["speed"], status["queue_length"]) == (1, 0)
    assert gateway.json("/model_details", model="tuned") == {"context_length": 2048}
    assert gateway.json("/count_token", prompt=" word" * 3000) == {"count": 3000, "error_code": 0}


@pytest.mark.parametrize(
    ("fields", "code", "named"),
    [
        ({"temperature": "hot"}, 40001, "temperature"),
        ({"prompt": ["a"]}, 40001, "prompt"),
        ({"max_new_tokens": 5.5}, 40001, "max_new_tokens"),
        ({"model": "nobody"}, 40301, "nobody"),
        ({"top_p": 1.5}, 40302, "top_p"),
        ({"max_new_tokens": -1}, 40302, "max_new_tokens"),
        ({"best_of": 2}, 40302, "best_of"),
        ({"prompt": "word " * 3000}, 40303, "2048"),
        ({"prompt": " word" * 2048}, 40303, "2048"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_is_a_200_with_its_code(gateway, fields, code, named):
    whole = gateway.json("/worker_generate", **GREEDY | fields)
    assert gateway.frames(**GREEDY | fields) == [whole]
    assert whole["error_code"] == code
    assert named in whole["text"]
