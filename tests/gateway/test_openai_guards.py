"""What must never reach vLLM's app or the engine, by HTTP or straight by tensor."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.gateway.samples import QUESTION
from triton_vllm_client import Client, NotFoundError
from triton_vllm_protocol.sampling import FIELDS

CLOSED_ROUTES = [
    "/invocations",
    "/ping",
    "/scale_elastic_ep",
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/sleep",
    "/wake_up",
    "/start_profile",
    "/collective_rpc",
    "/reset_prefix_cache",
    "/metrics",
    "/inference/v1/generate",
    "/v1/chat/completions/batch",
    "/v1/completions/render",
    "/v1/responses/resp_1/cancel",
    "/v1/completions/",
    "/v1/completions/../../invocations",
    "/v1/completions%2F..%2F..%2Finvocations",
    "//invocations",
    "/V1/COMPLETIONS",
]
GOOD = {"model": "tiny", "prompt": "a", "max_tokens": 2}
BODIES = {
    "/v1/completions": GOOD,
    "/v1/chat/completions": {"model": "tiny", "messages": QUESTION, "max_tokens": 2},
    "/v1/messages": {"model": "tiny", "messages": QUESTION, "max_tokens": 2},
    "/v1/responses": {"model": "tiny", "input": "a", "max_output_tokens": 2},
}


async def by_tensor(stack, path, body):
    async with Client(stack.grpc, model="tiny") as sdk, sdk.relay(path, body) as reply:
        return reply.status, json.loads(b"".join([data async for data in reply]))


def test_no_other_route_answers_over_http(gateway):
    for path in set(CLOSED_ROUTES) - {"/metrics"}:  # the gateway has metrics of its own
        for method in ("GET", "POST"):
            target = {"target": path.encode()}  # as written, which httpx would otherwise tidy
            reply = gateway.http.request(method, "/", json=GOOD, extensions=target)
            assert (path, reply.status_code) == (path, 404)


async def test_no_other_route_answers_by_tensor(stack):
    body = json.dumps(GOOD).encode()
    assert (await by_tensor(stack, "/v1/completions", body))[0] == 200
    for path in [*CLOSED_ROUTES, "/v1/models", "/health", "/v1/completions?x=1", "/openapi.json"]:
        with pytest.raises(NotFoundError, match="there is no route"):
            await by_tensor(stack, path, body)


async def test_the_bodys_own_model_is_ignored_by_tensor(stack, reference):
    body = {"model": "gamma", "prompt": "a", "max_tokens": 32, "temperature": 0}
    _, reply = await by_tensor(stack, "/v1/completions", json.dumps(body).encode())
    assert reply["model"] == "tiny"
    assert reply["choices"][0]["text"] == reference.text("a", 32, model="tiny")


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("field", ["kv_transfer_params", "ec_transfer_params", "vllm_xargs"])
async def test_engine_internals_are_refused_by_tensor(stack, path, field):
    status, reply = await by_tensor(
        stack, path, json.dumps(BODIES[path] | {field: {"a": 1}}).encode()
    )
    assert status == 400 and field in reply["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"max_tokens": 5.5}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"min_tokens": 1.5}, "min_tokens"),
        ({"ignore_eos": 1}, "ignore_eos"),
        ({"seed": 2**63 - 1, "n": 2}, "seed"),
        ({"top_k": 2**40}, "top_k"),
        ({"repetition_penalty": 1e-300}, "repetition_penalty"),
        ({"n": 129}, "max_n"),
        ({"n": 3, "best_of": 2}, "best_of"),
        ({"n": 100, "prompt": ["a"] * 100}, "sequences"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [512]}, "512"),
        ({"stop_token_ids": [512], "min_tokens": 1}, "stop_token_ids"),
        ({"logit_bias": {"512": 1}}, "logit_bias"),
        ({"allowed_token_ids": [512]}, "allowed_token_ids"),
        ({"logprobs": 21}, "logprobs"),
        ({"structured_outputs": {"regex": "("}}, "regex"),
        ({"lora_name": "gamma"}, "lora_name"),
        ({"model": 5}, "model"),
    ],
    ids=str,
)
def test_a_bad_field_is_named_in_a_400_before_any_stream(gateway, fields, named, stream):
    reply = gateway.post("/v1/completions", **GOOD | fields, stream=stream)
    assert reply.status_code == 400
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
    assert named in reply.json()["error"]["message"].lower()


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages", "/generate"])
@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"a":' * 100_000, b'{"n": NaN}'],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_no_json_object_is_a_400(gateway, path, body):
    reply = gateway.http.post(path, content=body)
    assert reply.status_code == 400
    assert "the body" in reply.json()["error"]["message"]


ODD_VALUES = st.recursive(
    st.none() | st.booleans() | st.text(max_size=3) | st.sampled_from([-1, 0, 1, 3, 0.5, 2**70]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=1)
    ),
    max_leaves=3,
)
MORE_FIELDS = ["stream", "echo", "top_logprobs", "tools", "tool_choice", "response_format", "text"]
INPUT_FIELDS = ["prompt", "messages", "input", "system", "stop_sequences", "stream_options"]
NAMES = sorted({*FIELDS, *MORE_FIELDS, *INPUT_FIELDS} - {"max_tokens"})


@settings(max_examples=120)
@given(
    st.sampled_from(sorted(BODIES)), st.dictionaries(st.sampled_from(NAMES), ODD_VALUES, max_size=2)
)
@example("/v1/completions", {"prompt": [[]]})
@example("/v1/completions", {"prompt": [""]})
@example("/v1/chat/completions", {"messages": []})
def test_odd_values_are_served_or_refused(gateway, path, fields):
    reply = gateway.post(path, **BODIES[path] | fields)
    assert reply.status_code in (200, 400), reply.text
    assert '"error":{' not in reply.text or reply.status_code == 400


def test_too_many_items_are_refused_unparsed(gateway):
    reply = gateway.post("/detokenize", tokens=[9] * 1_050_000)
    assert reply.status_code == 400 and "max_json_items is 1048576" in reply.text


def test_a_prompt_beyond_its_limit_is_refused_by_name(gateway):
    reply = gateway.post("/v1/completions", model="tiny", prompt="a " * (9 << 20)).json()["error"]
    assert "max_prompt_bytes is 16777216" in reply["message"]
    assert reply["code"] == "context_length_exceeded"
