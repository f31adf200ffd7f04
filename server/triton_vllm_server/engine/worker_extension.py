"""What each of vLLM's workers needs of ours, on any device. Its imports register our classes."""

from typing import Any

import triton_vllm_server.engine.checkpoint.any_encoder
import triton_vllm_server.engine.checkpoint.quantized.loader  # noqa: F401


class WorkerExtension:
    """For vLLM's `worker_extension_cls`, so this runs in each worker."""

    model_runner: Any

    def unused_lora_modules(self, lora_id: int) -> list[str]:
        manager = self.model_runner.lora_manager._adapter_manager
        adapter = manager.get_adapter(lora_id)
        used = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
        # Experts' weights are stacked under other names.
        return [
            n for n, each in adapter.loras.items() if id(each) not in used and ".experts" not in n
        ]
