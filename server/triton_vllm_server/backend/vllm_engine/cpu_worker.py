"""The classes that vLLM's `worker_cls` names on a CPU. They run in the engine's process."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from triton_vllm_server.backend.vllm_engine.cpu_weights import pack_weights_on_load


class Worker(CPUWorker):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        if vllm_config.lora_config:
            # vLLM's LoRA kernels are slow to import.
            from triton_vllm_server.backend.vllm_engine.cpu_lora import mend_lora

            mend_lora()
        super().__init__(vllm_config, *args, **kwargs)


class PackingWorker(Worker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        pack_weights_on_load()
        super().__init__(vllm_config, *args, **kwargs)
