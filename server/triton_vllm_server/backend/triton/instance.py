"""One loaded instance of a model: its event loop, its parts, and their start and stop."""

import asyncio
import gc
import os
import sys
import threading
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_vllm_protocol.control import DRAIN_FILE_VARIABLE
from triton_vllm_server.backend.lifecycle.service import Service
from triton_vllm_server.backend.triton import model_config
from triton_vllm_server.backend.triton.metrics import Metrics
from triton_vllm_server.backend.triton.threads import (
    TritonThreads,
    is_embedded_triton,
    release_own_process,
)
from triton_vllm_server.backend.wire.intake import Intake
from triton_vllm_server.backend.wire.outbox import Outbox
from triton_vllm_server.backend.wire.siblings import Siblings
from triton_vllm_server.config.settings import read_settings
from triton_vllm_server.engine.interface import EngineFactory
from triton_vllm_server.engine.stats import Stats

_HOUSEKEEPING_SECONDS = 0.25
_SWITCH_SECONDS = 0.0005
"""The outbox needs the interpreter's lock back after each message, and would wait 5 ms for it."""


class Instance:
    intake: Intake

    def __init__(self, args: dict[str, str], factory: EngineFactory) -> None:
        self._args = args
        self._factory = factory
        self._triton = os.getppid()
        release_own_process(self._triton)
        self._settings = read_settings(Path(pb_utils.get_model_dir()).absolute())
        sys.setswitchinterval(_SWITCH_SECONDS)
        self.stats = Stats()
        # An ensemble never lets go of a request whose step sends FINAL apart from its error.
        in_ensemble = model_config.is_ensemble_step(args["model_name"], self._settings.folder)
        self._outbox = Outbox(self._settings.final_flag_delay, errors_are_final=in_ensemble)
        self._metrics: Metrics | None = None
        self._service: Service | None = None
        self._housekeeping: asyncio.Task[None] | None = None
        self._loop = _new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="loop", daemon=True)
        self._thread.start()

    def start(self) -> None:
        self._run_on_loop(self._start())
        if model_config.reports_metrics(self._args):
            labels = {"model": self._args["model_name"], "version": self._args["model_version"]}
            self._metrics = Metrics(self.stats, labels)
        gc.collect()
        gc.freeze()  # vLLM's modules hold a million objects, which each full collection would walk

    def stop(self) -> None:
        self._run_on_loop(self._stop())
        self._outbox.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        if self._metrics:
            self._metrics.stop()
        gc.collect()  # Triton's objects must go while the stub can still talk to it

    def _run_on_loop(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self) -> None:
        name, settings = self._args["model_name"], self._settings
        placement = model_config.placement_of(self._args, settings.folder)
        service = Service(name, settings, placement, self._factory, self.stats, self._outbox)
        self._service = service
        self._housekeeping = asyncio.create_task(self._keep_house(service))
        await service.start()
        siblings = Siblings(f"{self._args['model_version']}/{name}", placement.instances)
        self.intake = Intake(settings, service, self._outbox, siblings)

    async def _stop(self) -> None:
        if self._housekeeping:
            self._housekeeping.cancel()
        if self._service:
            await self._service.stop()

    async def _keep_house(self, service: Service) -> None:
        drain_file = os.environ.get(DRAIN_FILE_VARIABLE)
        pins = self._settings.pin_triton_threads
        threads = None
        if pins or (pins is None and is_embedded_triton(self._triton)):
            threads = TritonThreads(self._triton)
        while os.getppid() == self._triton:
            if drain_file and os.path.exists(drain_file):
                service.draining = True
            # Not while loading: Triton may be about to start the next model's stub.
            if threads and self.stats.healthy:
                threads.pin_new()
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)
        os._exit(1)  # Triton is gone, and the engine follows the stub


def _new_event_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()
