"""What `Caller.on_usage` is told, whatever becomes of a call's attempts."""

import pytest

from tests.unit.sdk.cluster import Node, connect, later, read, simulated
from triton_vllm_client import Caller, Client, InvalidArgumentError
from triton_vllm_client._calls.meter import UsageMeter
from triton_vllm_protocol.events import HttpBody, Used


@pytest.mark.parametrize("streams", [True, False])
@simulated
async def test_an_answer_that_broke_off_counts_once(streams):
    told = []
    options = {"max_tokens": 5, "caller": Caller("ann", on_usage=lambda *used: told.append(used))}
    async with connect(node := Node()) as client:
        later(0.25, node.cut)
        await (read(client.stream("p", **options)) if streams else client.generate("p", **options))
    assert (len(node.requests), told) == (2, [(1, 5)])


def test_the_servers_count_completes_that_of_a_continued_and_then_aborted_stream():
    told = []
    meter = UsageMeter(lambda *used: told.append(used))
    meter.see(HttpBody(0, b"a", b"", 7, 3))
    meter.see(Used(0, 0, 0))  # its engine died with the count
    meter.hand_over()
    meter.see(HttpBody(0, b"b", b"", 0, 2))
    meter.report()
    meter.see(Used(0, 0, 6))
    meter.report()
    meter.report()
    assert told == [(7, 5), (0, 4)]


@pytest.mark.parametrize(
    "fields", [{"weight": 0}, {"weight": 101}, {"cache_scope": 1}, {"on_usage": 1}]
)
def test_a_bad_caller_is_refused_by_its_field(fields):
    with pytest.raises(InvalidArgumentError, match=f"{min(fields)} must be"):
        Client().stream("p", caller=Caller("ann", **fields))
