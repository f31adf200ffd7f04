"""One request on its way through a server."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from triton_vllm_protocol.events import Event


def discard(event: Event) -> None:
    """The `emit` of a job that has ended, or is on its way to another process."""


class JobUsage(msgspec.Struct):
    """What the engine has done for a job. Times are the machine's monotonic clock's."""

    prompt_tokens: int = 0
    output_tokens: int = 0
    finish_reason: str | None = None  # of the choice that ended last
    scheduled: float | None = None
    first_token: float | None = None


@dataclass(slots=True, eq=False)
class Job:
    id: int
    emit: Callable[[Event], None]
    label: str = ""
    trace: dict[str, str] | None = None
    session: int = 0  # the carrier's, whose jobs share their frames; none for a plain request
    forward: Callable[[bytes], None] | None = None  # takes its session's events, still encoded
    stream_interval: int = 1
    caller: str = ""
    background: bool = False
    weight: int = 1
    cache_scope: str = ""
    metered: bool = False
    fingerprint: str | None = None  # as in `carrier.Submission`
    size: int = 0  # of its request, in bytes
    arrived: float = field(default_factory=time.monotonic)
    usage: JobUsage = field(default_factory=JobUsage)

    @property
    def carried(self) -> bool:
        return bool(self.session)

    @property
    def work_class(self) -> str:
        return "background" if self.background else "interactive"
