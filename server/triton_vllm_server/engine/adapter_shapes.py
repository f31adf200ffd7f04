"""Refuses an adapter made for another model. vLLM would pad a smaller one and answer nonsense."""

import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from triton_vllm_server.config.adapter_files import SAFETENSORS
from triton_vllm_server.config.settings import SettingsError

_WEIGHT = re.compile(r"layers\.(\d+)\..*?(\w+)\.lora_([AB])\.weight$")
_READS_HIDDEN_STATE = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_WRITES_HIDDEN_STATE = ("o_proj", "down_proj")


def check_shapes(folder: Path, model_config: Any) -> None:
    if not (folder / SAFETENSORS).exists():
        return
    try:
        with safe_open(folder / SAFETENSORS, "numpy") as weights:
            names = weights.keys()
            shapes = {name: weights.get_slice(name).get_shape() for name in names}
    except SafetensorError as error:
        raise SettingsError(f"{SAFETENSORS} is damaged or half written: {error}") from None
    if not shapes:
        raise SettingsError(f"{SAFETENSORS} holds no weights")
    if model_config.is_multimodal_model:
        return  # its towers have widths of their own
    hidden, layers = model_config.get_hidden_size(), model_config.get_total_num_hidden_layers()
    for name, shape in shapes.items():
        if not (match := _WEIGHT.search(name)) or len(shape) != 2:
            continue
        layer, module, side = match.groups()
        reads = side == "A" and module in _READS_HIDDEN_STATE
        writes = side == "B" and module in _WRITES_HIDDEN_STATE
        if (reads and shape[1] != hidden) or (writes and shape[0] != hidden):
            raise SettingsError(
                f"it was made for another model: {name} has the shape {shape}, "
                f"but this model's hidden size is {hidden}"
            )
        if int(layer) >= layers:
            raise SettingsError(
                f"it was made for another model: it adapts layer {layer}, of {layers} here"
            )
