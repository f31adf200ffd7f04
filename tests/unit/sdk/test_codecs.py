"""Properties of the parts that parse, encode and order."""

import contextlib

import msgspec
import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2 import ModelMetadataResponse, ModelStreamInferResponse

from tests.support.carrier import codec
from triton_vllm_client import (
    Caller,
    FailedPreconditionError,
    InvalidArgumentError,
    ModelStatus,
    Reason,
)
from triton_vllm_client._replicas.affinity import Affinity
from triton_vllm_client._replicas.merge import merge_errors, merge_statuses
from triton_vllm_client._request import PreparedRequest, generate_request
from triton_vllm_client._transport.addresses import Address, endpoints_of, parse_addresses
from triton_vllm_client._transport.carrier import FrameOrder
from triton_vllm_client._transport.channel import _parse_stream_response
from triton_vllm_client._transport.errors import from_response
from triton_vllm_client._transport.plain.request import Signature
from triton_vllm_protocol.carrier import Frame
from triton_vllm_protocol.requests import Embed, Request, Tokenize
from triton_vllm_protocol.sampling import FIELDS

PARENT = f"00-{'a' * 32}-{'b' * 16}-01"
any_text = st.text(st.characters() | st.just("\ud800"), max_size=6)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_text, inner, max_size=3),
    max_leaves=5,
)


@given(
    anything,
    st.dictionaries(st.sampled_from(sorted(FIELDS)), anything, max_size=1),
    st.dictionaries(st.sampled_from(["timeout", "request_id", "trace"]), anything, max_size=1),
)
def test_any_arguments_give_a_decodable_request_or_a_refusal(prompt, sampling, options):
    for each in (prompt, "a good prompt"):
        with contextlib.suppress(InvalidArgumentError):
            request = generate_request(each, {"sampling": sampling}, stream=False)
            prepared = PreparedRequest(request, "model", Caller("a"), options)
            assert msgspec.msgpack.decode(prepared.encoded, type=Request) == request
            assert msgspec.msgpack.encode([prepared.label, prepared.timeout, prepared.trace])


@given(st.binary(min_size=1), st.text())
def test_an_error_that_is_not_utf8_still_reaches_its_request(text, id):
    response = ModelStreamInferResponse(infer_response={"id": id}).SerializeToString()
    parsed = _parse_stream_response(BytesValue(value=text).SerializeToString() + response)
    assert (parsed.error_message, parsed.infer_response.id) == (text.decode(errors="replace"), id)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("UNAVAILABLE: the engine stopped: it died", Reason.ENGINE_STOPPED),
        ("UNAVAILABLE: the engine stopped: no progress (stall_timeout)", Reason.ENGINE_STALLED),
        ("in ensemble 'a', UNAVAILABLE: the engine stopped: it died", Reason.ENGINE_STOPPED),
        ("INVALID_ARGUMENT: This model's maximum context length is 8", Reason.CONTEXT_LENGTH),
        ("INVALID_ARGUMENT: no field 'the engine stopped'", ""),
        ("Stub process 'a' is not healthy", Reason.CONNECTION_LOST),
    ],
)
def test_a_reason_is_read_from_a_plain_error_and_survives_merging(text, reason):
    error = from_response(text, "a server")
    assert error.reason == merge_errors([error, error]).copy().reason == reason


@pytest.mark.parametrize(
    ("headers", "kept"),
    [
        ({"traceparent": PARENT, "tracestate": "a=b", "cookie": "c"}, 2),
        ({"traceparent": PARENT, "tracestate": "not a state"}, 1),
        ({"traceparent": PARENT[:-1], "tracestate": "a=b"}, 0),
    ],
)
def test_only_valid_trace_headers_are_sent(headers, kept):
    request = PreparedRequest(Tokenize(["a"]), "model", Caller("a"), {"trace": headers})
    assert request.trace == (dict(list(headers.items())[:kept]) or None)


def signature(platform, *inputs):
    inputs = [{"name": name, "shape": [1]} for name in inputs]
    return Signature("m", ModelMetadataResponse(platform=platform, inputs=inputs))


@pytest.mark.parametrize("field", [{"lora_name": "a"}, {"truncate_prompt_tokens": 5}])
def test_an_embeddings_fields_go_to_an_ensemble_and_are_refused_elsewhere(field):
    request = Embed(["text"], field)
    (body,) = signature("ensemble", "embedding_request").inputs_for(request)["embedding_request"]
    assert msgspec.json.decode(body) == {"input": "text", "pooling_params": {}, **field}
    with pytest.raises(FailedPreconditionError, match=next(iter(field))):
        signature("vllm", "embedding_request", "sampling_parameters").inputs_for(request)


def test_another_backends_model_is_told_apart():
    assert signature("python", "text_input").task == "other"
    assert signature("vllm", "text_input", "sampling_parameters").task == "generate"
    with pytest.raises(FailedPreconditionError) as raised:
        signature("python", "INPUT0")
    assert raised.value.reason == Reason.NOT_A_LANGUAGE_MODEL


def test_a_newer_servers_status_is_read_and_merged():
    known = {"name": "m", "task": "rerank", "source": "", "context_length": 1}
    newer = msgspec.convert(known | {"state": "asleep", "protocol": 9, "new": 1}, ModelStatus)
    assert not newer.healthy
    assert merge_statuses([newer, ModelStatus(**known, state="draining")]).state == "draining"


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.randoms())
def test_frames_leave_in_order_however_they_arrive(lengths, random):
    runs = [
        [Frame(run, n, n == size - 1, []) for n in range(size)] for run, size in enumerate(lengths)
    ]
    arriving = [frame for run in runs for frame in run]
    random.shuffle(arriving)
    order = FrameOrder()
    released = [due for frame in arriving for due in order.release(frame)]
    assert [[f for f in released if f.run == run] for run in range(len(runs))] == runs
    assert not any(vars(order).values()), "an ended run must be forgotten"


@given(st.text("ab1.:[], /", max_size=12) | st.text())
def test_a_url_is_refused_or_survives_printing(url):
    with contextlib.suppress(InvalidArgumentError):
        addresses = parse_addresses(url)
        assert parse_addresses([str(address) for address in addresses]) == addresses


def test_url_forms():
    assert parse_addresses(["a, b.c:9", "[::1]:7", "a:8001", "https://d/v1"]) == [
        ("a", 8001, ""),
        ("b.c", 9, ""),
        ("::1", 7, ""),
        ("d", 443, "https"),
    ]


@pytest.mark.parametrize(
    ("found", "target"),
    [
        (["::1", "127.0.0.1"], ["name"]),
        (["192.0.2.1", "192.0.2.2"], ["192.0.2.1", "192.0.2.2"]),
        (["2001:db8::1", "2001:db8::2"], ["2001:db8::1", "2001:db8::2"]),
        (["2001:db8::1", "2001:db8::2", "192.0.2.1", "192.0.2.2"], ["192.0.2.1", "192.0.2.2"]),
    ],
)
def test_a_names_addresses_are_grouped_into_servers(found, target, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "name")
    assert [each.target.host for each in endpoints_of(Address("name", 1), found)] == target


def test_a_proxy_gets_the_name_unless_it_is_exempt_or_local(monkeypatch):
    monkeypatch.setenv("grpc_proxy", "http://proxy.invalid")
    monkeypatch.setenv("no_grpc_proxy", "x, .svc")

    def proxied(name, found):
        return [each.proxied for each in endpoints_of(Address(name, 1), found)]

    assert proxied("llm.example", ["192.0.2.1", "192.0.2.2"]) == [True]
    assert proxied("llm.svc", ["192.0.2.1", "192.0.2.2"]) == [False, False]
    assert proxied("llm.example", ["127.0.0.1"]) == [False]


def request_for(prompt, lora=None):
    return PreparedRequest(
        generate_request(prompt, {}, stream=False), "model", Caller("a"), {"lora": lora}
    )


def relayed(text):
    body = {"user": str(len(text)), "messages": [{"role": "user", "content": text}]}
    return PreparedRequest(codec("/v1/chat/completions", body).request, "model", Caller("a"), {})


def replicas(*loads):
    return {f"r{index}": load for index, load in enumerate(loads)}


@pytest.mark.parametrize(
    "make",
    [
        lambda topic, n: request_for(f"{topic} " * 200 + "?" * n),
        lambda topic, n: request_for([topic] * 200 + [7] * n),
        lambda topic, n: request_for([{"role": "user", "content": f"{topic} " * 200 + "?" * n}]),
        lambda topic, n: request_for("?" * n, lora=f"adapter{topic}"),
        lambda topic, n: relayed(f"{topic} " * 200 + "?" * n),
    ],
    ids=["text", "token ids", "messages", "adapter", "relayed"],
)
def test_separate_clients_send_a_prefix_to_one_replica(make):
    homes = [
        {Affinity().choose(make(topic, n), replicas(0, 1, 2)) for n in range(1, 6)}
        for topic in range(30)
    ]
    assert {len(home) for home in homes} == {1}
    assert len(set.union(*homes)) == 3


def test_load_outweighs_affinity_and_the_longest_prefix_wins():
    affinity, shared = Affinity(), "the same system prompt " * 20
    first, second = (request_for(shared + topic * 2000) for topic in "ab")
    assert affinity.choose(first, replicas(0, 50)) == "r0"
    assert affinity.choose(second, replicas(50, 0)) == "r1"
    assert affinity.choose(first, replicas(2, 0)) == "r0"
    assert affinity.choose(second, replicas(0, 2)) == "r1"
    assert affinity.choose(second, replicas(0, 50)) == "r0"
