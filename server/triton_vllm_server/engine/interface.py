"""The seam between the backend and the engine that does the work."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from triton_vllm_protocol.errors import Reason, UnavailableError
from triton_vllm_protocol.events import Event
from triton_vllm_protocol.requests import Request
from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.stats import Stats


def engine_stopped(cause: str) -> UnavailableError:
    """Clients of protocol version 1 know this failure by its first words."""
    return UnavailableError(f"the engine stopped: {cause}", Reason.ENGINE_STOPPED)


@dataclass(slots=True, eq=False)
class Job:
    """One request on its way through the backend."""

    id: int
    emit: Callable[[Event], None]
    label: str = ""
    trace: dict[str, str] | None = None
    echo: bool = False  # `Started` must bring the prompt's text
    carried: bool = False
    stream_interval: int = 1


@dataclass(frozen=True)
class Adapter:
    """One state of an adapter's files. New weights get a new `id` and `folder`."""

    name: str
    id: int
    folder: Path  # a private copy, which nobody changes under the engine
    source: Path


@dataclass(frozen=True)
class EngineFacts:
    task: Literal["generate", "embed"]
    source: str
    context_length: int
    takes_images: bool
    takes_adapters: bool


class Engine(Protocol):
    """Built on a thread of its own; every method but `shut_down` runs on the event loop."""

    facts: EngineFacts

    async def start(self) -> None: ...

    async def run(self, job: Job, request: Request, adapter: Adapter | None) -> None:
        """Emit the request's events, short of its ending. Cancelling the task frees the work."""

    async def load_adapter(self, adapter: Adapter) -> None: ...

    async def unload_adapter(self, adapter: Adapter) -> None: ...

    async def ping(self) -> None:
        """Return once the engine's own loop has answered."""

    def has_work(self) -> bool: ...

    def cause_of_death(self) -> str | None: ...

    def shut_down(self) -> None: ...


EngineFactory = Callable[[Settings, Placement, Stats], Engine]
