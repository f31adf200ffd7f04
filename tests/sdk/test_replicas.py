"""Choosing among replicas, on the scripted engine."""

import asyncio
import collections
import socket

import pytest

from tests.sdk.helpers import Cable, joined, read_all, started_together, until_idle, until_serving
from tests.support.endpoints import free_port
from tests.support.scripted_engine import answer
from tests.support.server import Server, scripted
from tests.support.waiting import eventually
from triton_vllm_client import Client, NotFoundError, Retry
from triton_vllm_client._replicas import group

ENDLESS = {"prompt": "on and on !delay=0.05", "max_tokens": 90_000}


@pytest.fixture(scope="module")
def pair():
    first = {"vllm_model": scripted(["gamma"]), "small": scripted(max_num_queued_reqs=1)}
    second = {"vllm_model": scripted(["gamma", "delta"]), "small": scripted(), "own": scripted()}
    with started_together(Server(first), Server(second)) as servers:
        yield servers


@pytest.fixture
async def client(pair):
    async with Client([server.grpc for server in pair]) as opened:
        await until_serving(opened, 2)
        yield opened
    for server in pair:
        await until_idle(server)


async def open_streams(client, count, **options):
    streams = [client.stream(**ENDLESS | options) for _ in range(count)]
    await asyncio.gather(*map(anext, streams))
    return streams


async def loads(client):
    return [status.open_requests for status in (await client.replicas()).values()]


async def test_a_first_burst_is_spread_evenly(pair):
    async with Client(",".join(server.grpc for server in pair)) as client:
        streams = await open_streams(client, 40)
        assert await loads(client) == [20, 20]
        assert (await client.status()).open_requests == len(streams)


async def test_other_clients_load_counts(pair, client):
    async with Client(pair[0].grpc) as other:
        streams = await open_streams(other, 10)
        await client.status()
        streams += await open_streams(client, 14)
        assert await loads(client) == [12, 12]


@pytest.mark.parametrize(
    "shared", [{"prompt": "a long beginning " * 40 + "!delay=0.05"}, {"lora": "gamma"}]
)
async def test_affinity_holds_until_load_is_uneven(client, shared):
    streams = await open_streams(client, 4, **shared)
    assert sorted(await loads(client)) == [0, 4]
    streams += await open_streams(client, 36, **shared)
    assert min(await loads(client)) >= 15


async def test_what_only_one_replica_has_goes_there(client):
    for _ in range(4):
        assert (await client.generate("p", lora="delta")).text == answer("p", lora="delta")
        assert (await client.generate("p", model="own")).text == answer("p")
    assert await client.models() == ["own", "small", "vllm_model"]
    assert (await client.status()).adapters == ("delta", "gamma")


async def test_overload_is_tried_elsewhere(pair, client):
    streams = await open_streams(client, 10, model="small")
    assert [server.status("small").open_requests for server in pair] == [1, len(streams) - 1]


async def test_a_dead_address_delays_nothing(pair):
    dead = f"127.0.0.1:{free_port()}"
    async with Client([dead, pair[0].grpc], retry=Retry(max_wait=0)) as client:
        assert (await client.generate("p")).text == answer("p")
        assert await client.is_healthy()
        assert (await client.replicas())[dead] is None
    async with Client([dead, pair[0].grpc], retry=Retry(max_wait=10_000)) as client:
        with pytest.raises(NotFoundError, match="no model 'typo'"):
            await client.generate("p", model="typo", timeout=60)


async def test_a_name_is_followed_as_its_addresses_change(pair, monkeypatch):
    records = ["127.0.0.1"]

    def look_up(host, port, *_, **__):
        assert host == "replicas.test"
        if not records:
            raise socket.gaierror("the name server is down")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, port)) for ip in records]

    async def until_addresses_are(*hosts):
        while list(await client.replicas()) != [f"{host}:{one.port}" for host in hosts]:
            await asyncio.sleep(0.02)

    monkeypatch.setattr(group, "LOOKUP_INTERVAL", 0.05)
    async with (
        Cable(pair[0], port=free_port()) as one,
        Cable(pair[1], "127.0.0.2", one.port) as two,
        Client(f"replicas.test:{one.port}") as client,
        asyncio.timeout(120),
    ):
        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        (old,) = await open_streams(client, 1)
        records.append("127.0.0.2")
        await until_addresses_are("127.0.0.1", "127.0.0.2")
        records.remove("127.0.0.1")
        await until_addresses_are("127.0.0.2")
        records.clear()
        for _ in range(10):  # the old stream stays where it is, and the name keeps its last address
            await anext(old)
        assert (await client.generate("p")).text == answer("p")
        assert (one.connections, one.open_connections, two.open_connections) == (1, 1, 1)
        await old.aclose()
        await eventually(lambda: not one.open_connections, "the old replica's connection to close")


@pytest.mark.extended
async def test_a_rolling_restart_under_load_gives_no_error(hand_overs):
    done = collections.Counter()
    stop = asyncio.Event()

    async def keep_asking(worker):
        while not stop.is_set():
            prompt = f"worker {worker} round {done[worker]} !delay=0.01"
            chunks = await read_all(client.stream(prompt, max_tokens=20, seed=1))
            assert joined(chunks) == answer(prompt, 20)
            done[worker] += 1

    with started_together(*(Server({"vllm_model": scripted()}) for _ in "ab")) as servers:
        async with Client([s.grpc for s in servers]) as client, asyncio.TaskGroup() as workers:
            for worker in range(8):
                workers.create_task(keep_asking(worker))
            for server in servers:
                await eventually(lambda s=server: s.status().open_requests, "work to drain")
                await asyncio.to_thread(server.restart)
                await eventually(
                    lambda s=server: s.status().generated_tokens, "it to be taken back"
                )
            stop.set()
    assert len(done) == 8
    assert not hand_overs
