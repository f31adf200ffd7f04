"""The seam between the backend and the engine that does the work."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, Protocol

from triton_vllm_protocol.errors import Reason, UnavailableError
from triton_vllm_protocol.requests import Request
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_server.config.adapter_files import Source
from triton_vllm_server.config.peft_config import LORA_RANKS
from triton_vllm_server.config.placement import Placement
from triton_vllm_server.config.planner import Allotment, Demand
from triton_vllm_server.config.server_folder import ServerFolder
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.stats import Stats

PROCESS_DIED: Final = "its process died"


def engine_stopped(cause: str, reason: Reason = Reason.ENGINE_STOPPED) -> UnavailableError:
    """Clients of plain tensors know this failure by its first words."""
    return UnavailableError(f"the engine stopped: {cause}", reason)


@dataclass(frozen=True)
class Adapter:
    """One state of an adapter's files. New weights get a new `id` and `folder`."""

    name: str
    id: int
    folder: Path  # a private copy, which nobody changes under the engine
    files: Source  # the originals, as they were copied
    rank: int
    fingerprint: str
    chat_template: str | None


@dataclass(frozen=True)
class EngineSpec:
    name: str  # of the model
    settings: Settings
    placement: Placement
    import_path: tuple[str, ...] = tuple(sys.path)  # the stub's, which has the model's folder
    seat: str = ""  # the same for an engine and one that is to replace it
    temporary_folder: str = ""  # for its processes alone; it goes with them
    server_folder: Path = Path()  # for all engines of its Triton


@dataclass(frozen=True)
class EngineFacts:
    task: str  # of `tasks.TASKS`
    source: str
    context_length: int
    takes_images: bool
    takes_adapters: bool
    demand: Demand = field(default_factory=Demand)
    other_tasks: tuple[str, ...] = ()
    max_lora_rank: int = LORA_RANKS[-1]
    max_running: int = 0  # requests in a batch
    fingerprint: str = ""  # once it has loaded
    fault: str = ""  # why it will not, where that shows beforehand

    @property
    def tasks(self) -> tuple[str, ...]:
        return (self.task, *self.other_tasks)


class Engine(Protocol):
    """Arguments, results and events are plain data, since they cross from process to process."""

    async def describe(self) -> EngineFacts:
        """Check the settings, without loading any weights."""

    async def load(self, allotment: Allotment) -> EngineFacts: ...

    async def run(self, job: Job, request: Request, adapter: Adapter | None) -> None:
        """Emit the request's events, short of its ending. Cancelling the task frees the work."""

    async def load_adapter(self, adapter: Adapter) -> None: ...

    async def unload_adapter(self, adapter: Adapter) -> None: ...

    async def ping(self) -> bool:
        """Once the engine's own loop has answered, say whether it is without work."""

    def cause_of_death(self) -> str | None: ...

    async def shut_down(self) -> None: ...


class WatchedEngine(Engine, Protocol):
    """An engine with the signs of life that show from outside it."""

    steps: int

    async def effort(self) -> object:
        """A value that changes while it downloads, reads weights or compiles."""

    async def memory(self) -> int:
        """The bytes of main memory that it holds."""


EngineFactory = Callable[[EngineSpec, Stats, ServerFolder], WatchedEngine]
