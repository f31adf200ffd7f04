"""One server that dies, freezes or restarts, on the scripted engine."""

import asyncio
import signal

import httpx
import pytest

from tests.sdk.helpers import Cable, joined, read_all
from tests.support.processes import is_alive
from tests.support.scripted_engine import answer
from tests.support.server import Server, scripted
from tests.support.waiting import eventually
from triton_vllm_client import (
    Client,
    DeadlineExceededError,
    Reason,
    Retry,
    UnavailableError,
)
from triton_vllm_client._replicas import replica

SLOW = "a slow answer !delay=0.02"
EXPLICIT_LOADING = ["--allow-admin", "--", "--model-control-mode=explicit", "--load-model=*"]


async def order(server, action):
    async with httpx.AsyncClient(trust_env=False, timeout=120) as http:
        reply = await http.post(f"{server.http}/v2/repository/models/vllm_model/{action}")
        reply.raise_for_status()


@pytest.mark.parametrize("choices", [1, 2])
async def test_a_cut_stream_goes_on(scripted_server, hand_overs, choices):
    async with Cable(scripted_server) as cable, Client(cable.address) as client:
        await anext(stream := client.stream(SLOW, max_tokens=50, lora="gamma", n=choices))
        cable.cut()
        await read_all(stream)
    texts = [choice.text for choice in stream.completion().choices]
    assert texts == [answer(SLOW, 50, "gamma", index) for index in range(choices)]
    assert (stream.usage.prompt_tokens, stream.usage.completion_tokens) == (4, 50 * choices)
    assert len(hand_overs) == 1


async def test_a_dead_connection_is_noticed_but_a_slow_answer_is_not(scripted_server):
    quiet = "one token in five seconds !delay=5"
    impatient = Retry(max_wait=0, max_silence=4)
    async with (
        Cable(scripted_server) as cable,
        Client(cable.address, retry=Retry(max_silence=2)) as cut_off,
        Client(scripted_server.grpc, retry=impatient) as healthy,
    ):
        slow = asyncio.create_task(healthy.generate(quiet, max_tokens=1))
        first = await anext(stream := cut_off.stream(SLOW, max_tokens=50))
        cable.go_dead()
        assert joined([first, *await read_all(stream)]) == answer(SLOW, 50)
        assert cable.connections > 1
        assert (await slow).text == answer(quiet, 1)
        cable.cut()


async def test_calls_outlast_a_server_that_freezes_and_is_replaced(hand_overs):
    with Server({"vllm_model": scripted()}) as server:
        async with (
            Client(server.grpc) as client,
            Client(server.grpc, retry=Retry(max_wait=0, max_silence=3)) as impatient,
        ):
            await anext(lost := impatient.stream(SLOW, max_tokens=5000))
            first = await anext(stream := client.stream(SLOW, max_tokens=100))
            server.kill_triton(signal.SIGSTOP)
            with pytest.raises(UnavailableError, match="silent for 3 s"):
                await read_all(lost)
            server.kill()
            waiting = asyncio.create_task(client.generate("sent while it is down"))
            with pytest.raises(DeadlineExceededError, match=r"the last try met: .*127\.0\.0\.1"):
                await client.generate("in a hurry", timeout=1)
            await asyncio.to_thread(server.start)
            assert joined([first, *await read_all(stream)]) == answer(SLOW, 100)
            assert (await waiting).text == answer("sent while it is down")
    assert len(hand_overs) == 1


@pytest.mark.extended
async def test_a_model_that_triton_is_loading_or_stopping_is_not_unknown(hand_overs):
    async def until_turned_away():
        with pytest.raises(UnavailableError, match=r"stopping|cannot reach"):
            while True:
                await impatient.generate("is it still there?", max_tokens=1)
                await asyncio.sleep(0.05)

    with Server({"vllm_model": scripted()}, flags=EXPLICIT_LOADING) as server:
        async with Client(server.grpc) as client, Client(server.grpc, retry=Retry(0)) as impatient:
            await impatient.generate("its idle stream must not hold up the unload")
            await client.status()  # to one that never saw it, it would be as if it were removed
            stub = server.stub()
            await order(server, "unload")
            await eventually(lambda: not is_alive(stub), "the model's process to end")
            await until_turned_away()
            waiting = asyncio.create_task(client.generate("sent while it is unloaded"))
            await order(server, "load")
            assert (await waiting).text == answer("sent while it is unloaded")

            first = await anext(stream := client.stream(SLOW, max_tokens=150))
            server.kill_triton(signal.SIGTERM)
            await until_turned_away()
            assert joined([first, *await read_all(stream)]) == answer(SLOW, 150)
    assert not hand_overs


async def test_a_busy_client_changes_its_stream_without_harm(scripted_server, monkeypatch):
    monkeypatch.setattr(replica, "LINK_LIFETIME", 0.4)
    quiet, no_retries = "one token in five seconds !delay=5", Retry(max_wait=0, max_silence=4)
    async with Cable(scripted_server) as cable, Client(cable.address, retry=no_retries) as client:
        slow = asyncio.create_task(client.generate(quiet, max_tokens=1))
        while not slow.done():
            assert joined(await read_all(client.stream(SLOW, max_tokens=5))) == answer(SLOW, 5)
        assert slow.result().text == answer(quiet, 1)
        monkeypatch.setattr(replica, "LINK_LIFETIME", 600)
        assert cable.connections > 2
        await eventually(lambda: cable.open_connections == 1, "the old streams to close")


async def test_a_request_that_kills_engines_is_given_up_alone():
    with Server({"vllm_model": scripted()}) as server:
        async with Client(server.grpc) as client:
            prompts = [f"{SLOW} {number}" for number in range(3)]
            killer, *innocent = await asyncio.gather(
                read_all(client.stream("!die")),
                *(client.generate(prompt, max_tokens=30) for prompt in prompts),
                return_exceptions=True,
            )
            assert isinstance(killer, UnavailableError)
            assert killer.reason == Reason.KEEPS_CRASHING
            assert [each.text for each in innocent] == [answer(each, 30) for each in prompts]
            assert (await client.generate("after")).text == answer("after")
            assert (await client.status()).engine_restarts == 4
