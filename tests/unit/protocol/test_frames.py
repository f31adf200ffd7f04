"""What the two sides of a carrier make of each other's messages."""

import pytest
from msgspec import msgpack, structs

from triton_vllm_client import FailedPreconditionError
from triton_vllm_protocol.carrier import VERSION, check_version
from triton_vllm_protocol.events import Delta, Done, Event, Failed, Started


@pytest.mark.parametrize("event", [Started(1, 2), Delta(1, 0, "é", [5]), Done(1), Failed(2, "x")])
def test_unknown_fields_are_skipped(event):
    longer = [event.__struct_config__.tag, *structs.astuple(event), {"a": [1]}, None]
    assert msgpack.decode(msgpack.encode(longer), type=Event) == event


@pytest.mark.parametrize(
    ("theirs", "peer", "older"),
    [
        (-1, "server", "server"),
        (1, "server", "client"),
        (-1, "client", "client"),
        (1, "client", "server"),
    ],
)
def test_another_version_is_refused_with_the_side_to_upgrade(theirs, peer, older):
    check_version(VERSION, peer)
    with pytest.raises(FailedPreconditionError, match=f"upgrade the {older}'s triton-vllm"):
        check_version(VERSION + theirs, peer)
