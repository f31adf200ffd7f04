"""A request's way through the backend, from its tensors to its one ending."""

import logging

import msgspec
import pytest

from tests.support.scripted_engine import answer
from tests.support.weights import hollow_weights
from tests.unit.backend.harness import ENDLESS, until
from triton_vllm_protocol.carrier import Batch
from triton_vllm_protocol.errors import Reason
from triton_vllm_protocol.events import Delta, Done, Failed
from triton_vllm_protocol.requests import Generate, Resume

TOKEN = "sixteen characters or more"
LIMITS = {"max_num_queued_reqs": 4, "max_prompt_bytes": 1000, "max_json_bytes": 2000}


async def test_a_default_adapter_serves_unless_the_base_is_named(load, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.safetensors").write_bytes(hollow_weights())
    backend = await load(adapters={"gamma": tmp_path}, default_lora="gamma")
    default = await backend.send(text_input="Hi", stream=True)
    base = await backend.send(text_input="Hi", stream=True, sampling_parameters={"lora_name": ""})
    assert (default.text, base.text) == (answer("Hi", lora="gamma"), answer("Hi"))


async def test_overload_is_refused_and_the_queue_frees_again(load):
    backend = await load(**LIMITS)
    held = [backend.send(**ENDLESS, abort_token=TOKEN) for _ in range(4)]
    assert (await backend.send(text_input="Hi")).error.startswith("RESOURCE_EXHAUSTED: ")
    assert (await backend.status()).healthy and not any(reply.finals for reply in held)
    await backend.send(control={"op": "abort", "tokens": [TOKEN]})
    assert (await backend.send(text_input="Hi", sampling_parameters={"n": 4})).error is None


async def test_a_deadline_ends_a_request_once(load):
    reply = await (await load()).send(**ENDLESS, timeout_seconds=0.03)
    assert reply.errors == ["DEADLINE_EXCEEDED: the request did not finish in 0.03 s"]


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"text_input": "é" * 501}, "max_prompt_bytes is 1000"),
        ({"input_token_ids": [1] * 251}, "max_prompt_bytes is 1000"),
        ({"messages": [{"role": "user", "content": "x" * 1001}]}, "max_prompt_bytes is 1000"),
        ({"text_input": "Hi", "sampling_parameters": {"stop": "x" * 2000}}, "max_json_bytes"),
        ({"text_input": "Hi", "sampling_parameters": "[" * 99 + "]" * 99}, "deeper than 64"),
        ({"text_input": "Hi", "sampling_parameters": {"n": 5}}, "max_num_queued_reqs is 4"),
        ({"control": "{}"}, "control is malformed"),
        ({"carrier": b"\xc1"}, "carrier is malformed"),
    ],
)
async def test_limits_are_named(load, fields, limit):
    reply = await (await load(**LIMITS)).send(**fields)
    assert reply.error.startswith("INVALID_ARGUMENT: ") and limit in reply.error


async def test_a_prompt_past_its_limit_says_so_by_type(load):
    reply = await (await load(**LIMITS)).carry(Generate(["x" * 1001]))
    assert [event.reason for event in reply.events] == [Reason.CONTEXT_LENGTH]


@pytest.mark.parametrize(
    ("resumed", "named"),
    [
        (Generate(["Hi"], resume=[Resume([1] * 100_001)]), "resume"),
        (Generate(["Hi"], sampling={"n": 2}, resume=[Resume([1])]), "each of the 2 choices"),
    ],
)
async def test_a_resumed_request_has_limits(load, resumed, named):
    (ending,) = (await (await load(**LIMITS)).carry(resumed)).events
    assert ending.error.startswith("INVALID_ARGUMENT: ") and named in ending.error


async def test_a_malformed_submission_fails_alone_and_unknown_fields_are_skipped(load):
    newer = {"kind": "generate", "prompts": ["Hi"], "of_a_later_release": 1}
    reply = await (await load()).carry({"kind": "generate", "prompts": 5}, {"kind": "dream"}, newer)
    assert [event.id for event in reply.events if isinstance(event, Failed)] == [0, 1]
    assert [event.text for event in reply.events if isinstance(event, Delta)] == [answer("Hi")]
    assert reply.events[-1] == Done(2)
    assert [frame.last for frame in reply.frames] == [False] * (len(reply.frames) - 1) + [True]


async def test_a_session_that_never_acknowledges_its_events_is_dropped(load):
    wide = Generate(["!pad=100000"], sampling={"max_tokens": 500}, stream=True)
    reply = await (await load(max_unread_bytes=8 << 20)).carry(wide)
    assert reply.error.startswith("RESOURCE_EXHAUSTED: ") and "max_unread_bytes" in reply.error
    assert sum(len(each["frame"][0]) for each in reply.responses) < 10 << 20


@pytest.mark.parametrize("log_prompts", [False, True])
async def test_requests_are_logged_without_prompts_unless_asked(load, caplog, log_prompts):
    caplog.set_level(logging.INFO)
    backend = await load(enable_log_requests=True, log_prompts=log_prompts)
    await backend.send(id="loud\n\x1b[2J", text_input="line\n\x1b[2J" + "y" * 999)
    await until(lambda: "OK" in caplog.text)
    log = "".join(caplog.messages)
    assert "loud" in log and "\x1b" not in log and "\n" not in log
    assert ("y" * 150 in log) == log_prompts and "y" * 201 not in log


async def test_a_client_of_another_version_is_told_what_to_upgrade(load):
    backend = await load()
    for tensor in (
        {"control": b'{"op": "status", "version": 3}'},
        {"carrier": msgspec.msgpack.encode(Batch("s", version=3))},
    ):
        assert (await backend.send(**tensor)).error == (
            "FAILED_PRECONDITION: the client speaks protocol 3, not 4: "
            "upgrade the client's triton-vllm"
        )
