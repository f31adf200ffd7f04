"""The class that Triton's Python backend calls."""

from __future__ import annotations  # Triton binds most of pb_utils only after the import

import asyncio
import gc
import logging
import os
import sys
import threading
from functools import partial
from pathlib import Path

import msgspec
import triton_python_backend_utils as pb_utils
import uvloop

from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_server.backend.instance import Instance, InstanceSpec
from triton_vllm_server.backend.lifecycle.supervisor import explain
from triton_vllm_server.backend.lifecycle.watchdog import EngineFailure
from triton_vllm_server.backend.triton import model_config, threads
from triton_vllm_server.backend.triton.abandoned_load import exit_if_load_abandoned
from triton_vllm_server.backend.triton.exchange import TritonSender, read_inference
from triton_vllm_server.backend.triton.log import log_to_triton
from triton_vllm_server.backend.triton.metrics import Metrics
from triton_vllm_server.config.repository import TritonConfig
from triton_vllm_server.config.server_folder import ServerFolder
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.interface import EngineFactory
from triton_vllm_server.engine.process.parent_link import link_to_parent
from triton_vllm_server.engine.process.proxy import EngineProxy

_log = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0
_SWITCH_SECONDS = 0.0005
"""The outbox needs the interpreter's lock back after each message, and would wait 5 ms for it."""


class TritonPythonModel:
    engine_factory: EngineFactory = EngineProxy

    @staticmethod
    def auto_complete_config(config: pb_utils.ModelConfig) -> pb_utils.ModelConfig:
        model_config.complete(config)
        exit_if_load_abandoned()
        return config

    def initialize(self, args: dict[str, str]) -> None:
        log_to_triton(args["model_name"])
        threads.release_own_process(os.getppid())
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._instance: Instance | None = None
        self._metrics: Metrics | None = None
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="loop", daemon=True).start()
        try:
            asyncio.run_coroutine_threadsafe(self._start(args), self._loop).result()
            return exit_if_load_abandoned()
        except Exception as error:
            if not isinstance(error, SettingsError | TritonVLLMError | EngineFailure):
                _log.info("the load failed", exc_info=error)
            cause = explain(error)
        self.finalize()
        exit_if_load_abandoned()
        raise pb_utils.TritonModelException(" ".join(cause.split()))

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        assert self._instance
        for request in requests:
            self._instance.intake.accept(partial(read_inference, request), TritonSender(request))

    def is_ready(self) -> bool:
        """Triton asks from release 26.03 on."""
        return self._instance is not None and self._instance.service.stats.healthy

    def finalize(self) -> None:
        if self._instance:
            self._loop.call_soon_threadsafe(self._watching.cancel)
            asyncio.run_coroutine_threadsafe(self._instance.stop(), self._loop).result()
            self._instance = None
        self._loop.call_soon_threadsafe(self._loop.stop)
        if self._metrics:
            self._metrics.stop()
        gc.collect()  # Triton's objects must go while the stub can still talk to it

    async def _start(self, args: dict[str, str]) -> None:
        triton, is_on_gpu = os.getppid(), args["model_instance_kind"] == "GPU"
        spec = InstanceSpec(
            name=args["model_name"],
            folder=Path(pb_utils.get_model_dir()).absolute(),
            config=msgspec.json.decode(args["model_config"], type=TritonConfig),
            gpu=int(args["model_instance_device_id"]) if is_on_gpu else None,
            server=ServerFolder.of(triton),
            instance=args["model_instance_name"],
        )
        self._instance = Instance(spec, type(self).engine_factory)
        self._watching = asyncio.create_task(self._watch_triton(spec.server, self._instance))
        await self._instance.start()
        if model_config.reports_metrics(spec.config):
            labels = {"model": spec.name, "version": args["model_version"]}
            self._metrics = await asyncio.to_thread(Metrics, self._instance.service.stats, labels)
        gc.freeze()  # what is loaded by now need not be walked by each full collection

    async def _watch_triton(self, server: ServerFolder, instance: Instance) -> None:
        triton = server.triton
        is_embedded = threads.is_embedded_triton(triton)
        tritons_threads = threads.TritonThreads(triton)
        while os.getppid() == triton:
            pins = instance.service.settings.pin_triton_threads
            # Not while loading: Triton may be about to start the next model's stub.
            if (is_embedded if pins is None else pins) and instance.service.stats.healthy:
                tritons_threads.pin_new()
            await link_to_parent(server).revive()
            await asyncio.sleep(_WATCH_SECONDS)
        os._exit(1)  # Triton is gone, and the engine follows the stub
