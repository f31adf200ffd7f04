"""One server that dies, freezes, restarts or is overloaded, on the scripted engine."""

import asyncio
import signal
from unittest.mock import Mock

import httpx
import pytest

from tests.sdk.helpers import Cable, joined, read_all, until_idle
from tests.support.processes import is_alive
from tests.support.scripted_engine import answer
from tests.support.server import Server, scripted
from tests.support.waiting import eventually
from triton_vllm_client import (
    Client,
    DeadlineExceededError,
    ResourceExhaustedError,
    Retry,
    UnavailableError,
    _search,
)
from triton_vllm_client._replicas import replica

SLOW = "a slow answer !delay=0.02"
EXPLICIT_LOADING = ["--allow-admin", "--", "--model-control-mode=explicit", "--load-model=*"]


async def order(server, action):
    async with httpx.AsyncClient(trust_env=False, timeout=120) as http:
        reply = await http.post(f"{server.http}/v2/repository/models/vllm_model/{action}")
        reply.raise_for_status()


async def cut_after_first_chunk(cable, stream):
    first = await anext(stream)
    cable.cut()
    return [first, *await read_all(stream)]


@pytest.mark.parametrize(
    "fields", [{}, {"temperature": 1, "repetition_penalty": 1.2, "presence_penalty": 0}]
)
async def test_a_cut_stream_goes_on(scripted_server, hand_overs, fields):
    async with Cable(scripted_server) as cable, Client(cable.address) as client:
        stream = client.stream(SLOW, max_tokens=50, lora="gamma", **fields)
        chunks = await cut_after_first_chunk(cable, stream)
    assert joined(chunks) == answer(SLOW, 50, "gamma")
    assert (stream.usage.prompt_tokens, stream.usage.completion_tokens) == (4, 50)
    assert len(hand_overs) == 1


@pytest.mark.parametrize(
    ("fields", "retry"),
    [
        ({"n": 2}, Retry()),
        ({"seed": 0}, Retry()),
        ({"presence_penalty": 0.5}, Retry()),
        ({"frequency_penalty": -0.5}, Retry()),
        ({"structured_outputs": {"regex": ".*"}}, Retry()),
        ({"bad_words": ["no way"]}, Retry()),
        ({}, Retry(continue_streams=False)),
        ({}, Retry(max_wait=0)),
        ({}, Retry(resume_wait=0)),
    ],
)
async def test_a_stream_that_may_not_go_on_fails_as_retryable(scripted_server, fields, retry):
    async with Cable(scripted_server) as cable, Client(cable.address, retry=retry) as client:
        stream = client.stream(SLOW, max_tokens=5000, **fields)
        with pytest.raises(UnavailableError, match="lost the connection") as raised:
            await cut_after_first_chunk(cable, stream)
    assert raised.value.retryable
    kept = stream.completion().choices[0]
    assert kept.text == answer(SLOW, len(kept.token_ids))


async def test_what_the_caller_has_not_seen_is_started_over(scripted_server, hand_overs):
    await until_idle(scripted_server)
    options = {"n": 2, "seed": 1, "max_tokens": 50}
    async with Cable(scripted_server) as cable, Client(cable.address) as client:
        before = (await client.status()).generated_tokens
        whole = asyncio.create_task(client.generate(SLOW, **options))
        async with client.stream(SLOW, **options) as unread:
            while (await client.status()).generated_tokens < before + 12:
                await asyncio.sleep(0.01)
            cable.cut()
            await whole
            await read_all(unread)
        assert cable.connections == 2
    for result in (whole.result(), unread.completion()):
        assert [c.text for c in result.choices] == [answer(SLOW, 50, index=i) for i in (0, 1)]
    assert not hand_overs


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
            assert "given up" in killer.message
            assert [each.text for each in innocent] == [answer(each, 30) for each in prompts]
            assert (await client.generate("after")).text == answer("after")
            assert (await client.status()).engine_restarts == _search.MAX_ENGINE_DEATHS


def test_meeting_one_dead_engine_again_counts_as_one_death():
    search = _search.Search(Mock(patience=lambda resuming: 1), work=None)
    place, death = Mock(), UnavailableError("the engine stopped: it died", "engine_stopped")

    def is_given_up_after(restarts):
        place.status.engine_restarts = restarts
        return search.note_failure(place, death, resuming=False) is not None

    assert [is_given_up_after(n) for n in (0, 0, 0, 0, 1, 1, 2, 3)] == [False] * 7 + [True]


async def test_overload_is_waited_out_for_as_long_as_allowed(scripted_server):
    prompts = [f"{SLOW} {number}" for number in range(12)]
    async with Client(scripted_server.grpc, model="small") as client:
        answers = await asyncio.gather(*(client.generate(p, max_tokens=5) for p in prompts))
        assert [each.text for each in answers] == [answer(each, 5) for each in prompts]
    async with Client(scripted_server.grpc, model="small", retry=Retry(max_wait=0.3)) as client:
        hogs = [client.stream(SLOW, max_tokens=50_000) for _ in range(4)]
        await asyncio.gather(*map(anext, hogs))
        with pytest.raises(ResourceExhaustedError):
            await client.generate("one too many")
