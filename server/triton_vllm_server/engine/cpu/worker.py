"""The classes that vLLM's `worker_cls` names on a CPU. They run in vLLM's core or its workers."""

import contextlib
import ctypes
import mmap
import os
import threading
import time
from typing import Any, Final

import torch

from triton_vllm_server.config import machine
from triton_vllm_server.engine.cpu.cores import CoreShare
from triton_vllm_server.engine.cpu.defaults import SHARE_CORES_VARIABLE
from triton_vllm_server.engine.cpu.int8 import pack_int8
from triton_vllm_server.engine.patches.cpu_nucleus import spare_the_sort
from triton_vllm_server.engine.patches.cpu_seeds import SeedKeepingWorker
from triton_vllm_server.engine.patches.cpu_shortcuts import SHORTCUTS, install_shortcuts
from triton_vllm_server.engine.patches.cpu_weights import Pack, pack_float16, pack_on_load

_TRIM_SECONDS: Final = 5
_set_threads: Final = torch.set_num_threads  # before vLLM's worker turns it off


class Worker(SeedKeepingWorker):
    _pack: Pack = staticmethod(pack_float16)

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        self._shortcuts = dict(SHORTCUTS)
        if vllm_config.lora_config:
            # vLLM's LoRA code is slow to import.
            from triton_vllm_server.engine.patches import cpu_lora as lora

            lora.mend_lora()
            self._shortcuts |= lora.SHORTCUTS
        if vllm_config.model_config.enforce_eager:  # the compiler cannot trace packed weights
            pack_on_load(self._pack)
        spare_the_sort()
        # PyTorch read these as it was imported, which in a forked process was long ago.
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            _set_threads(int(threads))
        if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
            torch._dynamo.config.disable = True
        self._most_threads = torch.get_num_threads()
        self._yields_cores = SHARE_CORES_VARIABLE in os.environ
        self._cores: CoreShare | None = None
        with contextlib.suppress(OSError):
            self._cores = CoreShare(machine.usable_cores())
        threading.Thread(target=_keep_trimming_heap, name="heap trimmer", daemon=True).start()
        super().__init__(vllm_config, *args, **kwargs)

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        with _UntouchedCache():
            super().initialize_from_config(*args, **kwargs)
        # A KV connector hooks the layers' usual way to their kernels.
        if self.model_config.enforce_eager and not self.vllm_config.kv_transfer_config:
            install_shortcuts(self.get_model(), self._shortcuts)

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        if self._cores is None:
            return super().execute_model(*args, **kwargs)
        with self._cores.step() as cores:
            threads = min(cores, self._most_threads)
            if self._yields_cores and threads != torch.get_num_threads():
                _set_threads(threads)
            return super().execute_model(*args, **kwargs)


class Int8Worker(Worker):
    _pack: Pack = staticmethod(pack_int8)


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


def _keep_trimming_heap() -> None:
    """Tensors of ever-changing sizes leave holes in glibc's heap, which would only ever grow."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        time.sleep(_TRIM_SECONDS)
        trim(0)
