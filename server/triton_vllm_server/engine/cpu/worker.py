"""The class that vLLM's `worker_cls` names on a CPU. It runs in vLLM's core or its workers."""

import contextlib
import mmap
import os
import threading
from typing import Any, Final

import torch

from triton_vllm_server.config import machine
from triton_vllm_server.engine import heap
from triton_vllm_server.engine.cpu.cores import CoreShare
from triton_vllm_server.engine.cpu.defaults import SHARE_CORES_VARIABLE, WEIGHT_BITS
from triton_vllm_server.engine.cpu.kernels import processor
from triton_vllm_server.engine.cpu.kernels.team import Team
from triton_vllm_server.engine.cpu.step.loading import Loading
from triton_vllm_server.engine.cpu.step.plan import Plan
from triton_vllm_server.engine.cpu.step.runner import Runner
from triton_vllm_server.engine.cpu.step.weights import Weights
from triton_vllm_server.engine.lasting import keeping
from triton_vllm_server.engine.patches.cpu_drafts import mend_sampling_of_drafts
from triton_vllm_server.engine.patches.cpu_nucleus import spare_the_sort
from triton_vllm_server.engine.patches.cpu_seeds import SeedKeepingWorker

_set_threads: Final = torch.set_num_threads  # before vLLM's worker turns it off


class Worker(SeedKeepingWorker):
    """vLLM builds and loads the model. Our runner takes its steps, if it has a plan."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        if vllm_config.lora_config:
            from triton_vllm_server.engine.patches.cpu_lora import mend_lora  # slow to import

            mend_lora()
        spare_the_sort()
        mend_sampling_of_drafts()
        # PyTorch read these as it was imported, which in a forked process was long ago.
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            _set_threads(int(threads))
        if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
            torch._dynamo.config.disable = True
        self._threads = self._most_threads = self._most_for_torch = torch.get_num_threads()
        self._cores: CoreShare | None = None
        with contextlib.suppress(OSError):
            self._cores = CoreShare(machine.usable_cores())
        self._yields_cores = SHARE_CORES_VARIABLE in os.environ
        self._loading: Loading | None = None
        self._runner: Any = super()
        threading.Thread(target=heap.keep_trimming, name="heap trimmer", daemon=True).start()
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        config = self.vllm_config
        if processor.IS_SUPPORTED and config.model_config.enforce_eager:  # or it is to be compiled
            bits = config.additional_config.get(WEIGHT_BITS)
            weights = Weights(Team(self._most_threads), config.model_config.dtype, bits)
            self._loading = Loading(config, weights)
        super().load_model(*args, **kwargs)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        if (loading := self._loading) and loading.traces:
            plan = Plan(loading.traces, loading.weights, self.vllm_config, kv_cache_config)
            self._runner = Runner(plan, self.vllm_config, self.model_runner)
            keeping.shared[:] = [keeping.Blocks(plan.blocks, plan.cache_layout)]
            if not self.model_config.is_multimodal_model:
                # What is left to PyTorch is small, and its threads would wait for ours.
                self._most_for_torch = 1
                _set_threads(1)
            return
        with _UntouchedCache():
            super().initialize_from_config(kv_cache_config)

    def takes_bundles(self) -> bool:
        traces = self._loading and self._loading.traces
        return bool(traces and traces.is_encoder and not self.model_config.is_multimodal_model)

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._cores is None:
            return self._runner.execute_model(scheduler_output)
        with self._cores.step() as cores:
            if self._yields_cores and (threads := min(cores, self._most_threads)) != self._threads:
                _set_threads(min(threads, self._most_for_torch))
                self._threads = threads
                if self._loading:
                    self._loading.weights.team.use(threads)
            return self._runner.execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._runner.sample_tokens(grammar_output)


class _UntouchedCache(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Takes the KV cache's zeros from the kernel, so that only the pages in use take memory."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_bytes = function is torch.zeros and kwargs.get("dtype") is torch.int8
        if is_bytes and len(args) == 1 and isinstance(args[0], int) and args[0]:
            return torch.frombuffer(mmap.mmap(-1, args[0], mmap.MAP_PRIVATE), dtype=torch.int8)
        return function(*args, **kwargs)
