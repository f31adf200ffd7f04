"""Triton's own generate routes and its metrics port."""

import json
import time

import httpx
import pytest

from tests.support.waiting import wait_until
from tests.support.weights import TINY_EOS

P = "one, two, three, four,"


def post(stack, route, model="vllm_model", **body):
    url = f"{stack.http}/v2/models/{model}/{route}"
    return httpx.post(url, json={"text_input": P} | body, timeout=120, trust_env=False)


def events(reply):
    return [json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data:")]


def test_whole_and_streamed_answers_equal_transformers(stack, reference):
    parameters = {"temperature": 0, "top_p": 0.5, "max_tokens": 8}
    whole = post(stack, "generate", parameters=parameters | {"stream": False})
    streamed = events(post(stack, "generate_stream", parameters=parameters | {"stream": True}))
    assert whole.json()["text_output"] == P + reference.text(P, 8)
    assert "".join(event["text_output"] for event in streamed) == reference.text(P, 8)


async def test_spellings_of_stop_and_max_tokens_agree_on_both_protocols(stack, client):
    texts = []
    for stop, max_tokens in [("seven", 64), ("seven", "64"), (["seven"], 64), (["seven"], "64")]:
        sampling = {"temperature": 0, "stop": stop, "max_tokens": max_tokens}
        texts.append((await client.ask(text_input=P, sampling_parameters=sampling)).text)
        replies = [post(stack, "generate", sampling_parameters=json.dumps(sampling))]
        if isinstance(stop, str):  # Triton's request parameters are scalars
            replies.append(post(stack, "generate", parameters=sampling))
        texts += [reply.json()["text_output"] for reply in replies]
    assert texts == [P + " five, six, "] * 10


def test_choices_streamed_equal_choices_whole(stack):
    sampling = json.dumps({"n": 3, "seed": 5, "stop": [","], "max_tokens": 12})
    asked = {"sampling_parameters": sampling, "exclude_input_in_output": True, "model": "tiny"}
    whole = post(stack, "generate", **asked).json()["text_output"]
    streamed = events(post(stack, "generate_stream", stream=True, **asked))
    pieces = zip(*(event["text_output"] for event in streamed), strict=True)
    assert ["".join(each) for each in pieces] == whole and len(set(whole)) == 3


def test_a_first_token_that_ends_the_request(stack):
    sampling = json.dumps({"temperature": 0, "logit_bias": {TINY_EOS: 100}})
    reply = post(stack, "generate_stream", "tiny", stream=True, sampling_parameters=sampling)
    assert [event["text_output"] for event in events(reply)] == [""]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"text_input": "word " * 3000}, "2048"),
        ({"parameters": {"min_length": 3}}, "'min_length'"),
        ({"parameters": {"max_tokens": 5.5}}, "max_tokens must be an integer"),
    ],
)
def test_bad_requests_are_400(stack, body, complaint):
    reply = post(stack, "generate", **body)
    assert reply.status_code == 400
    assert reply.json()["error"].startswith("INVALID_ARGUMENT: ")
    assert complaint in reply.json()["error"]


def test_metrics_count_what_was_served(stack, reference):
    prompt_tokens = len(reference.token_ids(P, model="tiny"))
    expected = {
        "vllm:prompt_tokens_total": prompt_tokens,
        "vllm:generation_tokens_total": 9,
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:time_per_output_token_seconds_count": 1,
        "vllm:e2e_request_latency_seconds_count": 1,
        "vllm:request_prompt_tokens_sum": prompt_tokens,
        "vllm:request_generation_tokens_sum": 9,
        "vllm:request_params_n_sum": 1,
        "vllm:prefix_cache_queries_total": prompt_tokens,
        "vllm:request_success_total": 1,
        "triton_vllm:request_errors_total": 1,
    }

    def totals():
        ours = [each for each in stack.metrics() if each.labels.get("model") == "tiny"]
        assert {each.labels["version"] for each in ours} == {"1"}
        return {name: sum(each.value for each in ours if each.name == name) for name in expected}

    def settled():
        first = totals()
        if first["vllm:generation_tokens_total"] != stack.status("tiny").generated_tokens:
            return None
        time.sleep(0.6)  # two flushes, so that earlier tests' other counts have arrived too
        return first if first == totals() else None

    stack.assert_idle("tiny")
    before = wait_until(settled, "the metrics to settle")
    post(stack, "generate", "tiny", parameters={"max_tokens": 9}).raise_for_status()
    post(stack, "generate", "tiny", parameters={"max_tokens": 0})
    after = {name: before[name] + change for name, change in expected.items()}
    wait_until(lambda: totals() == after, f"the metrics to reach {after}")
    assert stack.metric("triton_vllm:engine_healthy", model="tiny") == 1
