"""Faults and limits, with the scripted engine inside real Triton."""

import asyncio
import json
import os
import re
import sys

import httpx
import msgspec
import psutil
import pytest

from tests.support.models import scripted
from tests.support.plain import PlainClient
from tests.support.processes import is_alive
from tests.support.runtime import ROOT
from tests.support.scripted_engine import answer
from tests.support.server import Server
from tests.support.waiting import eventually, wait_until
from triton_vllm_protocol.carrier import Batch, Frame, Submission
from triton_vllm_protocol.events import Delta, Failed
from triton_vllm_protocol.requests import Generate

ENDLESS = {"text_input": "!delay=0.05", "stream": True, "sampling_parameters": {"max_tokens": 9999}}
MIB = 1 << 20


@pytest.fixture(scope="module")
def running():
    twins = scripted()
    twins.config = twins.config.replace("count: 1", "count: 2")
    limits = {"max_prompt_bytes": 1000, "max_json_bytes": 2000, "max_unread_bytes": 8 * MIB}
    models = {
        "vllm_model": scripted(stall_timeout=2),
        "looping": scripted(),
        "limited": scripted(max_num_queued_reqs=4, enable_log_requests=True, **limits),
        "chatty": scripted(
            ["gamma"], default_lora="gamma", enable_log_requests=True, log_prompts=True
        ),
        "twins": twins,
    }
    with Server(models) as server:
        yield server


@pytest.fixture
def server(running):
    processes = running.processes()
    yield running
    running.assert_idle()
    assert running.processes() == processes


@pytest.mark.parametrize(("fault", "cause"), [("!die", "died"), ("!stall", "stall_timeout")])
async def test_a_failed_engine_ends_open_requests_and_is_replaced(server, fault, cause):
    restarts = server.status().engine_restarts
    async with PlainClient(server.grpc) as client:
        bystander = await client.send(**ENDLESS).started()
        culprit = client.send(text_input=fault)
        for call in (bystander, culprit):
            assert (await call.closed()).error.startswith("UNAVAILABLE: the engine stopped")
            assert cause in call.error and call.finals == 1
        await eventually(server.is_serving)
        assert (await client.ask(text_input="Hi", stream=True)).text == answer("Hi")
    name = "triton_vllm:engine_restarts_total"
    await eventually(lambda: server.metric(name, model="vllm_model") == restarts + 1)


async def test_a_crash_loop_backs_off_and_says_why(server):
    blocker = server.version_folder("looping") / "refuse_build"
    blocker.touch()
    async with PlainClient(server.grpc, "looping") as client:
        await client.ask(text_input="!die")
        await eventually(lambda: "3 failures in a row" in server.status("looping").detail)
        refused = await client.ask(text_input="Hi")
        assert refused.error.startswith("UNAVAILABLE: ") and "refuses to build" in refused.error
        assert server.status("looping").state == "recovering"
        await eventually(lambda: not server.metric("triton_vllm:engine_healthy", model="looping"))
        blocker.unlink()
        await eventually(lambda: server.metric("triton_vllm:engine_healthy", model="looping"))
        assert (await client.ask(text_input="Hi")).error is None
    assert "next try in 2 s" in server.log


async def test_an_adapter_that_kills_the_engine_is_set_aside(server, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"kills_engine": true}')
    (tmp_path / "adapter_model.safetensors").touch()
    table = server.version_folder("chatty") / "multi_lora.json"
    table.write_text(json.dumps(json.loads(table.read_text()) | {"poison": str(tmp_path)}))
    await eventually(lambda: server.status("chatty").broken_adapters == ("poison",))
    await eventually(lambda: server.is_serving("chatty"))
    assert server.status("chatty").adapters == ("gamma",)


async def test_a_quiet_server_sends_each_token_on_its_own(server):
    async with PlainClient(server.grpc) as client:
        call = await client.ask(text_input="Hi", stream=True, sampling_parameters={"max_tokens": 9})
    assert [text for (text,) in call.column("text_output")] == re.findall(r" \w+", answer("Hi", 9))


async def test_a_default_adapter_serves_unless_the_base_is_named(server):
    async with PlainClient(server.grpc, "chatty") as client:
        default = await client.ask(text_input="Hi", stream=True)
        base = await client.ask(text_input="Hi", stream=True, sampling_parameters={"lora_name": ""})
    assert (default.text, base.text) == (answer("Hi", lora="gamma"), answer("Hi"))


async def test_overload_is_refused_and_the_queue_frees_again(server):
    token = "sixteen characters or more"
    async with PlainClient(server.grpc, "limited") as client:
        held = [client.send(**ENDLESS, abort_token=token) for _ in range(4)]
        refused = await client.ask(text_input="Hi")
        assert refused.error.startswith("RESOURCE_EXHAUSTED: ")
        assert server.status("limited").healthy and not any(call.ended for call in held)
        await client.ask(control={"op": "abort", "tokens": [token]})
        assert (await client.ask(text_input="Hi", sampling_parameters={"n": 4})).error is None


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
async def test_limits_are_named(server, fields, limit):
    async with PlainClient(server.grpc, "limited") as client:
        call = await client.ask(**fields)
    assert call.error.startswith("INVALID_ARGUMENT: ") and limit in call.error


def batch(*requests):
    encode = msgspec.msgpack.encode
    submissions = [Submission(id, msgspec.Raw(encode(each))) for id, each in enumerate(requests)]
    return encode(Batch(os.urandom(8).hex(), submissions))


async def test_a_malformed_submission_fails_alone(server):
    async with PlainClient(server.grpc) as client:
        call = await client.ask(carrier=batch({"kind": "generate", "text": 5}, Generate(text="Hi")))
    frames = [msgspec.msgpack.decode(news, type=Frame) for (news,) in call.column("news")]
    events = [event for frame in frames for event in frame.events]
    assert [event.id for event in events if isinstance(event, Failed)] == [0]
    assert [event.text for event in events if isinstance(event, Delta)] == [answer("Hi")]
    assert [frame.last for frame in frames] == [False] * (len(frames) - 1) + [True]


async def test_a_session_that_never_acknowledges_its_news_is_dropped(server):
    wide = Generate(text="!pad=100000 !delay=0.001", sampling={"max_tokens": 500}, stream=True)
    async with PlainClient(server.grpc, "limited") as client:
        call = await client.ask(carrier=batch(wide))
    assert call.error.startswith("RESOURCE_EXHAUSTED: ") and "max_unread_bytes" in call.error
    assert sum(len(news) for (news,) in call.column("news")) < 10 * MIB


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
async def test_a_grpc_cancel_frees_the_work(server, ending):
    endless = Generate(text="!delay=0.05", sampling={"max_tokens": 9999}, stream=True)
    async with PlainClient(server.grpc, deadline=3 if ending == "deadline" else None) as client:
        calls = [client.send(**ENDLESS) for _ in range(20)]
        calls += [client.send(**ENDLESS | {"stream": False}), client.send(carrier=batch(endless))]
        await calls[-1].started()
        if ending == "cancel":
            client.cancel()
    await eventually(lambda: server.status().open_requests == 0)


async def test_a_killed_client_frees_the_work(server):
    program = f"""
import asyncio
from tests.support.plain import PlainClient
async def main():
    async with PlainClient({server.grpc!r}) as client:
        await asyncio.gather(*(client.send(**{ENDLESS!r}).result() for _ in range(400)))
asyncio.run(main())
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, cwd=ROOT)
    try:
        await eventually(lambda: server.status().open_requests == 400)
    finally:
        process.kill()
        await process.wait()
    await eventually(lambda: server.status().open_requests == 0)


async def test_an_abort_reaches_whichever_instance_has_the_request(server):
    tokens = [f"the secret of request {number}" for number in range(8)]
    async with PlainClient(server.grpc, "twins") as client:
        calls = [await client.send(**ENDLESS, abort_token=token).started() for token in tokens]
        assert any(server.status("twins").open_requests < 8 for _ in range(4))
        await client.ask(control={"op": "abort", "tokens": tokens})
        for call in calls:
            assert (await call.until(lambda call=call: call.ended, 30)).error.startswith(
                "CANCELLED"
            )


async def test_requests_are_logged_without_prompts_unless_asked(server):
    async with PlainClient(server.grpc) as client:
        await client.ask(model="limited", id="quiet-1", text_input="a private matter")
        await client.ask(model="chatty", id="loud\n\x1b[2J", text_input="line\n\x1b[2J" + "y" * 999)
    await eventually(lambda: server.log.count("ended: OK") >= 2 and "prompt='line" in server.log)
    assert "'quiet-1' began" in server.log and "private matter" not in server.log
    assert "\x1b" not in server.log and "y" * 150 in server.log and "y" * 201 not in server.log


def test_tritons_threads_are_pinned_and_the_stubs_are_not(server):
    triton, everywhere = server.triton(), os.sched_getaffinity(0)
    threads = [thread.id for thread in triton.threads() if thread.id != triton.pid]
    pinned = [each for each in threads if os.sched_getscheduler(each) == os.SCHED_BATCH]
    assert len(pinned) > len(threads) / 2
    assert all(len(os.sched_getaffinity(each)) == 1 for each in pinned)
    for stub in psutil.Process(triton.pid).children():
        assert all(os.sched_getaffinity(thread.id) == everywhere for thread in stub.threads())


def test_reloading_in_place_keeps_the_metrics_and_triton_whole():
    flags = ["--allow-admin", "--", "--model-control-mode=explicit", "--load-model=*"]
    with Server({"vllm_model": scripted()}, flags=flags) as server:

        def post(path, **body):
            url = f"{server.http}/v2/{path}"
            httpx.post(url, json=body, timeout=120, trust_env=False).raise_for_status()

        for reloads in (1, 2, 3):
            old = server.stub()
            scripted(max_n=reloads).write(server.repository / "vllm_model")
            post("repository/models/vllm_model/load")
            wait_until(lambda old=old: not is_alive(old), "the old stub to exit")
            post("models/vllm_model/generate", text_input="Hi")
            total = 20 * reloads
            wait_until(lambda total=total: server.metric("vllm:generation_tokens_total") == total)
        assert server.metric("triton_vllm:engine_healthy") == 1
