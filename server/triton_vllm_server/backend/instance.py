"""One loaded instance of a model: its parts, and their start and stop. It needs no Triton."""

import asyncio
import os

from triton_vllm_protocol.control import DRAIN_FILE_VARIABLE
from triton_vllm_server.backend.lifecycle.service import Service
from triton_vllm_server.backend.wire.intake import Intake
from triton_vllm_server.backend.wire.outbox import Outbox
from triton_vllm_server.backend.wire.siblings import Siblings
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.interface import EngineFactory, Placement
from triton_vllm_server.engine.stats import Stats

_HOUSEKEEPING_SECONDS = 0.25


class Instance:
    """Lives on an event loop, which `intake.accept` may call into from another thread."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        placement: Placement,
        factory: EngineFactory,
        *,
        in_ensemble: bool,
    ) -> None:
        self.stats = Stats()
        # An ensemble never lets go of a request whose step sends FINAL apart from its error.
        self._outbox = Outbox(settings.final_flag_delay, errors_are_final=in_ensemble)
        self._service = Service(name, settings, placement, factory, self.stats, self._outbox)
        siblings = Siblings(f"{settings.folder.name}/{name}", placement.instances)
        self.intake = Intake(settings, self._service, self._outbox, siblings)
        self._housekeeping = asyncio.create_task(self._keep_house())

    async def start(self) -> None:
        await self._service.start()

    async def stop(self) -> None:
        self._housekeeping.cancel()
        await self._service.stop()
        await asyncio.to_thread(self._outbox.stop)

    async def _keep_house(self) -> None:
        drain_file = os.environ.get(DRAIN_FILE_VARIABLE)
        while True:
            if drain_file and os.path.exists(drain_file):
                self._service.draining = True
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)
