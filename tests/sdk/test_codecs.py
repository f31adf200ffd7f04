"""Properties of the parts that parse, encode and order."""

import contextlib
from types import SimpleNamespace

import msgspec
import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import serialize_byte_tensor

from triton_vllm_client import InvalidArgumentError
from triton_vllm_client._replicas.addresses import Address, endpoints_of, parse_addresses
from triton_vllm_client._replicas.affinity import Affinity
from triton_vllm_client._transport.carrier import FrameOrder
from triton_vllm_client._transport.messages import pack_strings, unpack_strings
from triton_vllm_client._work import Work, generate_request, http_request
from triton_vllm_protocol.carrier import Frame
from triton_vllm_protocol.requests import Request
from triton_vllm_protocol.sampling import FIELDS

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
            request = generate_request(each, (), None, sampling, {}, stream=False)
            work = Work(request, "model", **{"timeout": None, **options})
            assert msgspec.msgpack.decode(work.encoded, type=Request) == request
            assert msgspec.msgpack.encode([work.label, work.timeout, work.trace])


@given(st.lists(st.binary(), min_size=1))
def test_string_tensors_match_the_official_clients(elements):
    official = serialize_byte_tensor(numpy.array(elements, dtype=object)).item()
    assert pack_strings(elements) == official
    assert unpack_strings(official) == elements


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
    assert parse_addresses(["a, b.c:9", "[::1]:7", "a:8001"]) == [
        ("a", 8001),
        ("b.c", 9),
        ("::1", 7),
    ]


@pytest.mark.parametrize(
    ("found", "dialled"),
    [
        (["::1", "127.0.0.1"], ["name"]),
        (["192.0.2.1", "192.0.2.2"], ["192.0.2.1", "192.0.2.2"]),
        (["2001:db8::1", "2001:db8::2"], ["2001:db8::1", "2001:db8::2"]),
        (["2001:db8::1", "2001:db8::2", "192.0.2.1", "192.0.2.2"], ["192.0.2.1", "192.0.2.2"]),
    ],
)
def test_a_names_addresses_are_grouped_into_servers(found, dialled, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "name")
    assert [each.dialled.host for each in endpoints_of(Address("name", 1), found)] == dialled


def test_a_proxy_gets_the_name_unless_it_is_exempt_or_local(monkeypatch):
    monkeypatch.setenv("grpc_proxy", "http://proxy.invalid")
    monkeypatch.setenv("no_grpc_proxy", "x, .svc")

    def proxied(name, found):
        return [each.proxied for each in endpoints_of(Address(name, 1), found)]

    assert proxied("llm.example", ["192.0.2.1", "192.0.2.2"]) == [True]
    assert proxied("llm.svc", ["192.0.2.1", "192.0.2.2"]) == [False, False]
    assert proxied("llm.example", ["127.0.0.1"]) == [False]


def work_for(prompt, lora=None):
    return Work(generate_request(prompt, (), lora, None, {}, stream=False), "model", None)


def relayed(text):
    body = {"user": str(len(text)), "messages": [{"role": "user", "content": text}]}
    return Work(http_request("/", msgspec.json.encode(body), "model", None), "model", None)


def replicas(*loads):
    return [SimpleNamespace(name=f"r{index}", load=load) for index, load in enumerate(loads)]


@pytest.mark.parametrize(
    "make",
    [
        lambda topic, n: work_for(f"{topic} " * 200 + "?" * n),
        lambda topic, n: work_for([topic] * 200 + [7] * n),
        lambda topic, n: work_for([{"role": "user", "content": f"{topic} " * 200 + "?" * n}]),
        lambda topic, n: work_for("?" * n, lora=f"adapter{topic}"),
        lambda topic, n: relayed(f"{topic} " * 200 + "?" * n),
    ],
    ids=["text", "token ids", "messages", "adapter", "relayed"],
)
def test_separate_clients_send_a_prefix_to_one_replica(make):
    homes = [
        {Affinity().choose(make(topic, n), replicas(0, 1, 2)).name for n in range(1, 6)}
        for topic in range(30)
    ]
    assert {len(home) for home in homes} == {1}
    assert len(set.union(*homes)) == 3


def test_load_outweighs_affinity_and_the_longest_prefix_wins():
    affinity, shared = Affinity(), "the same system prompt " * 20
    first, second = (work_for(shared + topic * 2000) for topic in "ab")
    assert affinity.choose(first, replicas(0, 50)).name == "r0"
    assert affinity.choose(second, replicas(50, 0)).name == "r1"
    assert affinity.choose(first, replicas(2, 0)).name == "r0"
    assert affinity.choose(second, replicas(0, 2)).name == "r1"
    assert affinity.choose(second, replicas(0, 50)).name == "r0"
