"""A frame from a newer server is read as far as this release knows it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import ValidationError, msgpack, to_builtins

from triton_vllm_protocol.carrier import Frame, decode_frame
from triton_vllm_protocol.events import Delta, Done, Failed, HttpBody, Started

KNOWN = [Started(1, 2), Delta(1, 0, "é", [5]), HttpBody(2, b"a", b"b"), Done(1), Failed(2, "x")]
extra = st.lists(st.none() | st.integers(0, 9) | st.binary() | st.just({"a": [1]}), max_size=2)


@given(st.lists(st.tuples(st.sampled_from(KNOWN) | st.integers(50, 999), extra)), extra)
def test_unknown_events_and_fields_are_skipped(items, frame_fields):
    events = [
        [item, *more] if type(item) is int else [*to_builtins(item, builtin_types=[bytes]), *more]
        for item, more in items
    ]
    frame = decode_frame(msgpack.encode([1, 2, True, events, 3, *frame_fields]))
    assert frame == Frame(1, 2, True, [item for item, _ in items if item in KNOWN], 3)


def test_a_damaged_known_event_is_not_skipped():
    with pytest.raises(ValidationError):
        decode_frame(msgpack.encode([0, 0, False, [[99], [1, 7, "not an index"]]]))
