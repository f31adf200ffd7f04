"""Refuses an adapter made for another model. vLLM would pad a smaller one and answer nonsense."""

import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from vllm.lora.peft_helper import PEFTHelper

from triton_vllm_protocol.uploads import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from triton_vllm_server.config.settings import SettingsError, read_json_object

_WEIGHT = re.compile(r"layers\.(\d+)\..*?(\w+)\.lora_([AB])\.weight$")
_EMBEDDINGS = tuple(
    f"{module}.{part}weight"
    for module in ("embed_tokens", "lm_head")
    for part in ("", "base_layer.")
)
_READS_HIDDEN_STATE = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_WRITES_HIDDEN_STATE = ("o_proj", "down_proj")


def check_adapter(folder: Path, model_config: Any) -> None:
    config = read_json_object(folder / ADAPTER_CONFIG)
    for key in ("rank_pattern", "alpha_pattern"):
        if config.get(key) and key not in PEFTHelper.__dataclass_fields__:
            raise SettingsError(f"its {key} needs a newer vLLM than this server has")
    if not (folder / ADAPTER_WEIGHTS).exists():
        return
    with safe_open(folder / ADAPTER_WEIGHTS, "numpy") as weights:
        names = weights.keys()
        shapes = {name: weights.get_slice(name).get_shape() for name in names}
    if not shapes:
        raise SettingsError(f"{ADAPTER_WEIGHTS} holds no weights")
    for name, shape in shapes.items():  # PEFT saves these where a trainer has added tokens
        if name.endswith(_EMBEDDINGS) and shape[0] != (size := model_config.get_vocab_size()):
            raise SettingsError(f"it was trained with {shape[0]} tokens, and this model has {size}")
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
