"""The carrier: many requests in one Triton request, and all their events in each response.

Triton moves only some thousand messages a second. With a carrier, messages grow with engine
steps and not with tokens. A client sends each `Batch` as MessagePack in the `carrier` tensor and
gets `Frame`s in the `frame` tensor.

The Triton request that brought a session's newest batch carries the events of all the session's
requests until the next batch takes over, or until no request is left. So an idle session
holds nothing in the server.
"""

from typing import Annotated, Final

from msgspec import Meta, Raw, Struct

from triton_vllm_protocol.errors import FailedPreconditionError

VERSION: Final = 4
"""Both sides must have the same. Each skips the fields that it does not know."""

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
    caller: str = ""  # whose turn it takes; by default the session's
    background: bool = False
    weight: Annotated[int, Meta(ge=1, le=MAX_WEIGHT)] = 1  # its caller's share
    cache_scope: str = ""  # cached prefixes are shared only within one
    metered: bool = False  # it wants `Used`, even if it is aborted
    fingerprint: str | None = None  # that its answer must have; "" for one that stays the same


class Batch(Struct, omit_defaults=True):
    """Submissions are taken before aborts. An aborted request ends as CANCELLED."""

    session: str  # random and secret, one per gRPC stream and model
    submit: list[Submission] = []
    abort: list[int] = []
    version: int = 0


class Frame(Struct, array_like=True, gc=False):
    """Triton keeps order only within one of its requests, so frames are numbered.

    A *run* lasts while the session has open requests; every request lies within one run. The
    client applies a run's frames by `number`, from 0, and forgets the run after its `last`.
    """

    run: int
    number: int
    last: bool
    parts: list[Raw]  # each a `list[Event]`, which the stub passes on as the engine wrote it


def check_version(theirs: int, peer: str) -> None:
    """`peer` is "server" or "client"."""
    if theirs != VERSION:
        older = peer if theirs < VERSION else {"server": "client", "client": "server"}[peer]
        raise FailedPreconditionError(
            f"the {peer} speaks protocol {theirs}, not {VERSION}: upgrade the {older}'s triton-vllm"
        )
