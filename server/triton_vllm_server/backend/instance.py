"""One loaded instance of a model: its parts, and their start and stop. It needs no Triton."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from triton_vllm_protocol.control import GetStatus, Question
from triton_vllm_protocol.uploads import SECRET_VARIABLE, verify
from triton_vllm_protocol.wire.failures import coded
from triton_vllm_protocol.wire.intake import Intake
from triton_vllm_server.backend.lifecycle.service import Service
from triton_vllm_server.backend.wire.outbox import Outbox
from triton_vllm_server.backend.wire.siblings import Siblings
from triton_vllm_server.backend.wire.steps import StepListener
from triton_vllm_server.config import uploads
from triton_vllm_server.config.adapter_files import on_its_base_model
from triton_vllm_server.config.placement import place
from triton_vllm_server.config.repository import TritonConfig, may_be_a_step, origin_of
from triton_vllm_server.config.server_folder import ServerFolder, is_draining
from triton_vllm_server.config.settings import FOLLOW_FILES_VARIABLE, Settings, read_settings
from triton_vllm_server.engine.interface import EngineFactory, EngineSpec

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
    instance: str = ""  # its name, which a reload keeps


class Instance:
    """Lives on an event loop, which `intake.accept` may call into from another thread."""

    def __init__(self, spec: InstanceSpec, factory: EngineFactory) -> None:
        self._spec = spec
        self._loaded_from = spec.folder.resolve()  # `llm-server` moves the link for a successor
        settings = read_settings(origin_of(spec.folder), uploads.folder_of(spec.server, spec.name))
        settings = on_its_base_model(settings)
        instances = self._engine_spec(settings).placement.instances
        self._outbox = Outbox(settings.final_flag_delay)
        self.service = Service(settings, self._engine_spec, factory, spec.server, self._outbox)
        self._siblings = Siblings(spec.server, f"{spec.folder.name}/{spec.name}", instances)
        loop = asyncio.get_running_loop()
        self.intake = Intake(self.service, self._outbox, loop, self._answer, self._siblings.tell)
        self._siblings.listen(self.intake.abort_here)
        self._steps = StepListener(spec.server, spec.name, spec.folder.name, self.intake)
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self.service.revisions.start()
        await self._look_for_pipelines()
        await self._keep_house()
        chores = {self._keep_house: HOUSEKEEPING_SECONDS, self._look_for_pipelines: SURVEY_SECONDS}
        chores[self._revise] = SURVEY_SECONDS
        self._tasks = [asyncio.create_task(_repeat(*each)) for each in chores.items()]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._steps.close()
        await self.service.stop()
        self._siblings.close()
        await asyncio.to_thread(self._outbox.stop)

    def _engine_spec(self, settings: Settings) -> EngineSpec:
        spec = self._spec
        seat = f"{spec.name}/{spec.folder.name}/{spec.instance}/{spec.gpu}"
        return EngineSpec(spec.name, settings, place(settings, spec.config, spec.gpu), seat=seat)

    def _answer(self, question: Question, reply: Callable[[object], None]) -> None:
        if isinstance(question, GetStatus):
            return reply(self._siblings.with_their_requests(self.service.status()))
        try:
            order = verify(question, os.environ.get(SECRET_VARIABLE, ""), self._spec.name)
            self._spec.server.make()
            return reply(uploads.carry_out(order, self.service.settings))
        except Exception as error:
            return reply(coded(error))

    async def _keep_house(self) -> None:
        if is_draining():
            self.service.draining = True
        self._siblings.publish(self.service.status())
        if self.service.revisions.is_removed:
            self._steps.close()
        else:
            await self._steps.keep_listening()

    async def _look_for_pipelines(self) -> None:
        # An ensemble or a BLS call waits for ever if FINAL comes apart from an error.
        self._outbox.errors_are_final = await asyncio.to_thread(
            may_be_a_step, self._spec.name, self.service.settings.model_folder.parent
        )

    async def _revise(self) -> None:
        await self.service.revisions.make_room_for_adapters()
        if not os.environ.get(FOLLOW_FILES_VARIABLE):
            return
        await self.service.revisions.follow(
            is_there=self._loaded_from.is_dir(), is_idle=not self.service.stats.open_requests
        )
        self._outbox.final_flag_delay = self.service.settings.final_flag_delay


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            await chore()
        except Exception:
            _log.exception("housekeeping failed")
