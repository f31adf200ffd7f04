"""The carrier's messages, for tests that go past the SDK."""

import msgspec

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.dialects.codec import Origin
from triton_vllm_protocol.dialects.routes import codec_for
from triton_vllm_protocol.events import Event
from triton_vllm_protocol.values import Fields


def events_of(frame):
    parts = (msgspec.msgpack.decode(part, type=list[Event]) for part in frame.parts)
    return [event for part in parts for event in part]


def codec(path, body, **origin):
    body = msgspec.json.decode(msgspec.json.encode(body))  # a codec may change what it is given
    return codec_for(path)(Fields("", body), Origin(path, "id", "any", **origin))


def whole_reply(reading, events):
    answer = Answer()
    for event in events:
        answer.add(event)
    return msgspec.json.decode(reading.whole(answer))


def streamed_reply(reading, events):
    answer = Answer()  # as in the SDK, which drops what a hand-over repeats
    return b"".join(map(reading.take, filter(answer.add, events))) + reading.end()
