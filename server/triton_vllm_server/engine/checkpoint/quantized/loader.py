"""The `load_format` of the checkpoints that we unpack. It runs in vLLM's workers."""

import copy
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from triton_vllm_server.engine.checkpoint.quantized import four_bits, gguf_tensors
from triton_vllm_server.engine.checkpoint.quantized.grids import LOAD_FORMAT, stored_quantization


@register_model_loader(LOAD_FORMAT)
class _Loader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        super().__init__(usual := copy.copy(load_config))
        usual.load_format = "auto"

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        if (stored := stored_quantization(model_config))["quant_method"] == "gguf":
            self.counter_before_loading_weights = time.perf_counter()
            return gguf_tensors.read(Path(model_config.model))
        return four_bits.unpacked(super().get_all_weights(model_config, model), stored)
