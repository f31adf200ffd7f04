"""Faults and limits, with the scripted engine inside real Triton."""

import asyncio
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
from tests.support.server import Server, StartError
from tests.support.waiting import eventually, wait_until
from triton_vllm_protocol.carrier import VERSION, Batch, Submission
from triton_vllm_protocol.requests import Generate

STANDING_STILL = """
import os, subprocess

def initialize(self, args, initialize=TritonPythonModel.initialize):
    subprocess.run(f"kill -STOP {os.getpid()}; sleep 4; kill -CONT {os.getpid()}", shell=True)
    initialize(self, args)

TritonPythonModel.initialize = initialize
"""

ENDLESS = {"text_input": "!delay=0.05", "stream": True, "sampling_parameters": {"max_tokens": 9999}}


@pytest.fixture(scope="module")
def running():
    twins = scripted()
    twins.config = twins.config.replace("count: 1", "count: 2")
    models = {"vllm_model": scripted(stall_timeout=2), "twins": twins}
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


async def test_a_quiet_server_sends_each_token_on_its_own(server):
    async with PlainClient(server.grpc) as client:
        call = await client.ask(text_input="Hi", stream=True, sampling_parameters={"max_tokens": 9})
    assert [text for (text,) in call.column("text_output")] == re.findall(r" \w+", answer("Hi", 9))


def batch(*requests):
    encode = msgspec.msgpack.encode
    submissions = [Submission(id, msgspec.Raw(encode(each))) for id, each in enumerate(requests)]
    return encode(Batch(os.urandom(8).hex(), submissions, version=VERSION))


@pytest.mark.parametrize("ending", ["cancel", "deadline"])
async def test_a_grpc_cancel_frees_the_work(server, ending):
    endless = Generate(["!delay=0.05"], sampling={"max_tokens": 9999}, stream=True)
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
        await client.ask(control={"op": "abort", "tokens": tokens})
        for call in calls:
            assert (await call.until(lambda call=call: call.ended, 30)).error.startswith(
                "CANCELLED"
            )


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


async def test_every_instance_reports_the_open_requests_of_all(server):
    """A drain ends when one status shows none."""
    token = "sixteen characters or more"
    async with PlainClient(server.grpc, "twins") as client:
        await client.send(**ENDLESS, abort_token=token).started()
        try:
            await eventually(
                lambda: {server.status("twins").open_requests for _ in range(12)} == {1}
            )
        finally:
            await client.ask(control={"op": "abort", "tokens": [token]})


def test_a_stub_that_stands_still_as_it_loads_fails_the_load_and_does_not_hang_it():
    model = scripted()
    model.model_py += STANDING_STILL
    with pytest.raises(StartError, match="stood still as it loaded"), Server({"m": model}):
        pass


def test_a_config_that_asks_triton_to_batch_is_told_what_to_remove():
    model = scripted()
    model.config = model.config.replace(
        "max_batch_size: 0", "max_batch_size: 8 dynamic_batching {}"
    )
    complaint = "remove max_batch_size and dynamic_batching. vLLM batches requests itself"
    with pytest.raises(StartError, match=complaint), Server({"vllm_model": model}, verbose=False):
        pass
