"""The class that Triton's Python backend calls."""

from __future__ import annotations  # Triton binds most of pb_utils only after the import

import logging

import triton_python_backend_utils as pb_utils

from triton_vllm_server.backend.triton import model_config
from triton_vllm_server.backend.triton.instance import Instance
from triton_vllm_server.backend.triton.log import log_to_triton
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.factory import create_engine
from triton_vllm_server.engine.interface import EngineFactory

_log = logging.getLogger(__name__)


class TritonPythonModel:
    engine_factory: EngineFactory = staticmethod(create_engine)

    @staticmethod
    def auto_complete_config(config: pb_utils.ModelConfig) -> pb_utils.ModelConfig:
        model_config.complete(config)
        return config

    def initialize(self, args: dict[str, str]) -> None:
        log_to_triton(args["model_name"])
        self._instance: Instance | None = None
        try:
            self._instance = Instance(args, type(self).engine_factory)
            self._instance.start()
            return
        except SettingsError as error:
            cause = str(error)
        except Exception as error:
            _log.info("the load failed", exc_info=error)
            cause = f"{type(error).__name__}: {error}"
        self.finalize()
        raise pb_utils.TritonModelException(" ".join(cause.split()))

    def execute(self, requests: list[pb_utils.InferenceRequest]) -> None:
        assert self._instance
        for request in requests:
            self._instance.intake.accept(request)

    def is_ready(self) -> bool:
        """Triton asks from release 26.03 on."""
        return self._instance is not None and self._instance.stats.healthy

    def finalize(self) -> None:
        instance, self._instance = self._instance, None
        if instance:
            instance.stop()
