"""Slow requests, large replies and idle readers. Times are simulated."""

import asyncio

import pytest

from tests.unit.gateway.fakes import InProcess
from tests.unit.sdk.cluster import Node, answer, connect, later, open_relay, simulated
from triton_vllm_client import Reason, ResourceExhaustedError

MIB = 1 << 20


@pytest.fixture(autouse=True)
def without_threads(monkeypatch):
    """The simulated clock would jump while one works."""

    async def call(function, *args):
        return function(*args)

    monkeypatch.setattr(asyncio, "to_thread", call)


@simulated
async def test_a_request_that_stalls_engines_stalls_one_replica_and_fails_alone():
    nodes = [Node(recovery=30) for _ in range(3)]
    prompts = ["stall", *"abcdefgh"]
    async with connect(*nodes, max_wait=10) as client:
        calls = (client.generate(prompt, max_tokens=5) for prompt in prompts)
        culprit, *others = await asyncio.gather(*calls, return_exceptions=True)
    assert sorted(node.restarts for node in nodes)[:2] == [0, 0]
    assert culprit.reason == Reason.KEEPS_CRASHING
    assert [each.text for each in others] == [answer(prompt, 5) for prompt in prompts[1:]]


@pytest.mark.parametrize("fate", ["never rebuilds", "is lost"])
@simulated
async def test_a_call_leaves_a_stalled_replica_that_does_not_come_back(fate):
    stalling, other = Node(recovery=5000), Node(state="draining")
    async with connect(stalling, other, max_wait=10) as client:
        later(0.15, setattr, other, "state", "serving")
        later(3, stalling.stop_engine, "engine_stalled")
        if fate == "is lost":
            later(5, stalling.kill)
        assert (await client.generate("p", max_tokens=50)).text == answer("p", 50)
    assert len(other.requests) == 1


@simulated
async def test_a_late_probe_is_no_outage_unless_the_link_is_silent():
    async with connect(node := Node()) as client:
        await client.status()
        node.probe_seconds = 60
        assert await client.is_healthy()
        node.links[0].silent_for = 5
        assert not await client.is_healthy()


@simulated
async def test_a_gateway_that_was_held_up_stays_healthy():
    async def held_up():
        asyncio.get_running_loop().now += 30
        await asyncio.sleep(0.01)
        return ["vllm_model"]

    gateway = InProcess()
    gateway.sdk.models = held_up
    assert (await gateway.get("/health")).status_code == 200


def streaming():
    node = Node()
    node.padding = "x" * MIB
    return node


@pytest.mark.parametrize("mebibytes", [20, 10_000])
@simulated
async def test_a_stream_that_nobody_reads_is_dropped_and_frees_the_engine(mebibytes):
    async with connect(node := streaming()) as client, open_relay(client, mebibytes) as reply:
        await anext(reply)
        await asyncio.sleep(25)
        assert not node.open
        with pytest.raises(ResourceExhaustedError, match="16 MiB"):
            await anext(reply)


@simulated
async def test_a_stream_that_is_read_slowly_comes_whole_and_in_small_pieces():
    sizes = []
    async with connect(streaming()) as client, open_relay(client, 40) as reply:
        async for piece in reply:
            sizes.append(len(piece))
            await asyncio.sleep(5)
    assert [size // MIB for size in sizes if size] == [1] * 40
