"""What `Caller.on_usage` is told, whatever becomes of a call's attempts."""

import pytest

from tests.unit.sdk.cluster import Node, connect, later, read, simulated
from triton_vllm_client import Caller, Client, InvalidArgumentError
from triton_vllm_protocol.events import Used


@pytest.mark.parametrize("streams", [True, False])
@simulated
async def test_an_answer_that_broke_off_counts_once(streams):
    told = []
    options = {"max_tokens": 5, "caller": Caller("ann", on_usage=lambda *used: told.append(used))}
    async with connect(node := Node()) as client:
        later(0.25, node.cut)
        await (read(client.stream("p", **options)) if streams else client.generate("p", **options))
    assert (len(node.requests), told) == (2, [(1, 5)])


@simulated
async def test_the_servers_count_completes_that_of_a_continued_and_then_aborted_stream():
    told = []
    caller = Caller("ann", on_usage=lambda *used: told.append(used))
    async with connect(node := Node()) as client:
        later(0.35, node.cut)
        async with client.stream("p", max_tokens=50, caller=caller) as stream:
            for _ in range(5):
                await anext(stream)
            (call,) = node.links[0].calls.values()
        call.settle(Used(0, 0, 6))  # the second engine's, which had made four more
        call.settle(Used(0, 0, 6))
    assert told == [(1, 5), (0, 4)]


@pytest.mark.parametrize(
    "fields", [{"weight": 0}, {"weight": 101}, {"cache_scope": 1}, {"on_usage": 1}]
)
def test_a_bad_caller_is_refused_by_its_field(fields):
    with pytest.raises(InvalidArgumentError, match=f"{min(fields)} must be"):
        Client().stream("p", caller=Caller("ann", **fields))
