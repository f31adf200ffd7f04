"""The classes that vLLM's `worker_cls` names on a CPU. They run in the engine's process."""

import ctypes
import threading
import time
from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from triton_vllm_server.engine.cpu.weights import pack_weights_on_load

_TRIM_SECONDS = 5


class Worker(CPUWorker):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        if vllm_config.lora_config:
            # vLLM's LoRA kernels are slow to import.
            from triton_vllm_server.engine.cpu.lora import mend_lora

            mend_lora()
        threading.Thread(target=_keep_trimming_heap, name="heap trimmer", daemon=True).start()
        super().__init__(vllm_config, *args, **kwargs)


class PackingWorker(Worker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        pack_weights_on_load()
        super().__init__(vllm_config, *args, **kwargs)


def _keep_trimming_heap() -> None:
    """Tensors of ever-changing sizes leave holes in glibc's heap, which would only ever grow."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        time.sleep(_TRIM_SECONDS)
        trim(0)
