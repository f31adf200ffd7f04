"""One loaded instance of a model: its parts, and their start and stop. It needs no Triton."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from triton_vllm_protocol.control import DRAIN_FILE_VARIABLE
from triton_vllm_server.backend.lifecycle.service import Service
from triton_vllm_server.backend.wire.intake import Intake
from triton_vllm_server.backend.wire.outbox import Outbox
from triton_vllm_server.backend.wire.siblings import Siblings
from triton_vllm_server.config.placement import place
from triton_vllm_server.config.repository import TritonConfig, is_ensemble_step
from triton_vllm_server.config.server_folder import ServerFolder
from triton_vllm_server.config.settings import read_settings
from triton_vllm_server.engine.interface import EngineFactory
from triton_vllm_server.engine.stats import Stats

_log = logging.getLogger(__name__)

HOUSEKEEPING_SECONDS = 0.25
SURVEY_SECONDS = 1.0


@dataclass(frozen=True)
class InstanceSpec:
    """What Triton tells an instance about itself."""

    name: str
    folder: Path  # of the model's version
    config: TritonConfig
    gpu: int | None  # the device of a KIND_GPU instance
    server: ServerFolder


class Instance:
    """Lives on an event loop, which `intake.accept` may call into from another thread."""

    def __init__(self, spec: InstanceSpec, factory: EngineFactory) -> None:
        self.settings = settings = read_settings(spec.folder)
        placement = place(settings, spec.config, spec.gpu)
        self.stats = Stats()
        self._spec = spec
        self._outbox = Outbox(settings.final_flag_delay)
        self._service = Service(spec.name, settings, placement, factory, self.stats, self._outbox)
        model = f"{spec.folder.name}/{spec.name}"
        self._siblings = Siblings(spec.server, model, placement.instances)
        self.intake = Intake(settings, self._service, self._outbox, self._siblings)
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self._service.start()
        await self._survey_repository()
        await self._keep_house()
        self._tasks = [
            asyncio.create_task(_repeat(self._keep_house, HOUSEKEEPING_SECONDS)),
            asyncio.create_task(_repeat(self._survey_repository, SURVEY_SECONDS)),
        ]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._service.stop()
        self._siblings.close()
        await asyncio.to_thread(self._outbox.stop)

    async def _keep_house(self) -> None:
        if os.path.exists(os.environ.get(DRAIN_FILE_VARIABLE, "")):
            self._service.draining = True
        self._siblings.publish(self._service.status())

    async def _survey_repository(self) -> None:
        # An ensemble never lets go of a request whose step sends FINAL apart from its error.
        self._outbox.errors_are_final = await asyncio.to_thread(
            is_ensemble_step, self._spec.name, self._spec.folder.parents[1]
        )


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await chore()
        except Exception:
            _log.exception("housekeeping failed")
