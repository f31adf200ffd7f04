"""What the warm parent imports, and when vLLM may be forked."""

import contextlib
import ctypes
import importlib
import logging
import os
from typing import Any, Final

from vllm.platforms import current_platform
from vllm.platforms.interface import in_wsl

from triton_vllm_server.engine.patches.fork_core import fork_the_core
from triton_vllm_server.engine.versions import is_tested_on_a_cpu

_log = logging.getLogger(__name__)

_OURS: Final = ("process.main", "vllm_engine", "scheduling.scheduler")
_CUDA_ERROR_NOT_INITIALIZED: Final = 3
_OMP_PAUSE_HARD: Final = 2


def preload() -> None:
    modules = [f"{__package__}.{name}" for name in _OURS]
    modules.append("vllm.model_executor.models.llama")  # and so the layers that most models use
    if has_our_step := current_platform.is_cpu() and is_tested_on_a_cpu():
        modules.append(f"{__package__}.cpu.worker")
    for module in modules:
        importlib.import_module(module)
    if has_our_step:
        importlib.import_module(f"{__package__}.cpu.kernels.compiling").load_all()


def obstacle() -> str:
    """Why a child of this process could not use its device, or nothing."""
    if current_platform.is_cpu():
        return ""
    if not current_platform.is_cuda() or in_wsl():
        return "forking is known to be safe only on a CPU, or with CUDA outside WSL"
    if _cuda_has_started():
        return "CUDA has started"
    # vLLM remembers what it has learnt of GPU 0, which is another one for each engine.
    try:
        kinds = set(map(current_platform.get_device_name, range(current_platform.device_count())))
    except Exception:  # as for a MIG slice that is named by its UUID
        return "NVML does not name the GPUs"
    return "the GPUs are of different kinds" if len(kinds) > 1 else ""


class CoreStart:
    """Forks vLLM's core where it runs the model itself. Workers need variables set at a start."""

    def __init__(self, config: Any) -> None:
        self.has_forked, parallel = False, config.parallel_config
        is_alone = (
            parallel.distributed_executor_backend == "uni" and parallel.data_parallel_size == 1
        )
        # On a CPU, only our worker sets its threads after the start.
        is_ready = not current_platform.is_cpu() or str(parallel.worker_cls).startswith(__package__)
        if _may_fork and is_alone and is_ready and not parallel.numa_bind:
            fork_the_core(self._may_fork_now)
            os.register_at_fork(before=_end_openmp_threads)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    def _may_fork_now(self) -> bool:
        """Loading a tokenizer or a picture processor may have started CUDA."""
        if cause := obstacle():
            _log.info("its core imports vLLM itself: %s", cause)
        self.has_forked = not cause
        return self.has_forked


def _cuda_has_started() -> bool:
    count = ctypes.byref(ctypes.c_int())
    return bool(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(count) != _CUDA_ERROR_NOT_INITIALIZED)


def _end_openmp_threads() -> None:
    """A forked child would wait for ever on the pool that a picture processor's warm-up leaves."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_HARD)


_may_fork: Final = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") != "spawn"  # as the user set it
