"""Replicas whose model sleeps. Times are simulated."""

import asyncio

import pytest

from tests.unit.sdk.cluster import Node, connect, simulated


def burst(client, size):
    return asyncio.gather(*(client.generate("p", max_tokens=2) for _ in range(size)))


@pytest.mark.parametrize(
    "states", [("sleeping", "waking", "serving"), ("recovering", "sleeping", "waking")]
)
@simulated
async def test_the_replica_that_is_soonest_ready_gets_the_work_and_names_the_state(states):
    nodes = [Node(state=state) for state in states]
    async with connect(*nodes) as client:
        assert (await client.status()).state == states[-1]
        await burst(client, 30)
    assert [len(node.requests) for node in nodes] == [0, 0, 30]


@simulated
async def test_a_burst_wakes_one_replica_and_its_wait_is_no_outage():
    nodes = [Node(state="sleeping", recovery=60) for _ in range(3)]
    async with connect(*nodes, max_wait=1) as client:
        await burst(client, 30)
    assert sorted(len(node.requests) for node in nodes) == [0, 0, 30]


@simulated
async def test_what_the_awake_replicas_refuse_wakes_another():
    nodes = [Node(capacity=2), Node(capacity=2), Node(state="sleeping")]
    async with connect(*nodes, max_wait=1) as client:
        assert (await client.status()).memory_bytes == 200
        await burst(client, 10)
    assert [len(node.requests) for node in nodes] == [2, 2, 6]
