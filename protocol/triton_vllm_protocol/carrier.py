"""The carrier: many requests in one Triton request, and all their events in each response.

Triton moves only some thousand messages a second. With a carrier, messages grow with engine
steps and not with tokens. A client sends each `Batch` as MessagePack in the `carrier` tensor and
gets `Frame`s in the `news` tensor.

The Triton request that brought a session's newest batch carries the events of all the session's
requests until the next batch takes over, or until no request is left. So an idle session
holds nothing in the server.
"""

from typing import Annotated, Final, get_args

from msgspec import Meta, Raw, Struct, ValidationError, msgpack

from triton_vllm_protocol.events import Event

VERSION: Final = 3
"""Each side skips the events and fields that it does not know. So a client sends what must be
honoured only to a server of the version that brought it."""

MAX_WEIGHT: Final = 100

RENEW_AFTER_FRAMES: Final = 1024
RENEW_AFTER_BYTES: Final = 4 << 20
"""Triton keeps a request's responses until it ends. Each time one has brought this much, the
client sends a batch, empty if need be. The server drops a session that goes far beyond."""


class Submission(Struct, omit_defaults=True):
    id: int  # unique in the session
    request: Raw  # a `requests.Request`, decoded apart so that a bad one fails alone
    timeout: float | None = None  # seconds from arrival
    label: str = ""  # the caller's request id, for the server's log
    trace: dict[str, str] | None = None  # W3C `traceparent` and `tracestate`
    caller: str = ""  # version 2: whose turn it takes; by default the session's
    background: bool = False  # version 2
    weight: Annotated[int, Meta(ge=1, le=MAX_WEIGHT)] = 1  # version 2: its caller's share
    cache_scope: str = ""  # version 2: cached prefixes are shared only within one
    metered: bool = False  # version 2: it wants `Used`, even if it is aborted


class Batch(Struct, omit_defaults=True):
    """Submissions are taken before aborts. An aborted request ends as CANCELLED."""

    session: str  # random and secret, one per gRPC stream and model
    submit: list[Submission] = []
    abort: list[int] = []
    version: int = 1


class Frame(Struct, array_like=True, gc=False):
    """Triton keeps order only within one of its requests, so frames are numbered.

    A *run* lasts while the session has open requests; every request lies within one run. The
    client applies a run's frames by `number`, from 0, and forgets the run after its `last`.
    """

    run: int
    number: int
    last: bool
    events: list[Event]
    version: int = 1


class _RawFrame(Struct, array_like=True):
    run: int
    number: int
    last: bool
    events: list[Raw]
    version: int = 1


class _Tagged(Struct, array_like=True):
    tag: int


_KNOWN_TAGS: Final = {kind.__struct_config__.tag for kind in get_args(Event)}
_frames: Final = msgpack.Decoder(Frame)
_events: Final = msgpack.Decoder(Event)


def decode_frame(payload: bytes | memoryview) -> Frame:
    """Skips a newer release's events. Only a frame that has some pays for a second pass."""
    try:
        return _frames.decode(payload)
    except ValidationError:
        raw = msgpack.decode(payload, type=_RawFrame)
    known = [each for each in raw.events if msgpack.decode(each, type=_Tagged).tag in _KNOWN_TAGS]
    return Frame(raw.run, raw.number, raw.last, list(map(_events.decode, known)), raw.version)
