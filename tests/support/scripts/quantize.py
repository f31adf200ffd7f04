"""Copy a Llama as an int8 compressed-tensors checkpoint: `quantize.py SOURCE TARGET`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

target = Path(shutil.copytree(*sys.argv[1:3]))
weights = load_file(target / "model.safetensors")
for name in [each for each in weights if each.endswith("_proj.weight")]:
    scale = np.maximum(np.abs(weights[name]).max(axis=1, keepdims=True), 1e-6) / 127
    weights[name] = np.round(weights[name] / scale).astype(np.int8)
    weights[f"{name}_scale"] = scale.astype(np.float32)
save_file(weights, target / "model.safetensors", {"format": "pt"})

int8 = {"num_bits": 8, "type": "int", "symmetric": True}
scheme = {
    "targets": ["Linear"],
    "weights": int8 | {"strategy": "channel", "dynamic": False},
    "input_activations": int8 | {"strategy": "token", "dynamic": True},
}
config = json.loads((target / "config.json").read_text())
config["quantization_config"] = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {"all": scheme},
    "ignore": ["lm_head"],
}
(target / "config.json").write_text(json.dumps(config))
