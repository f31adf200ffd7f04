"""Quantize a Llama to 4 bits in each layout, with the packers of vLLM and compressed-tensors.

Beside each `LAYOUT` lies `LAYOUT-floats`, which has the same values.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack, pack_cols

OUT, SOURCE, GROUP = Path(sys.argv[1]), Path(json.loads(sys.argv[2])["source"]), 32
WEIGHTS = {
    "num_bits": 4,
    "type": "int",
    "strategy": "group",
    "group_size": GROUP,
    "symmetric": False,
}
CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True},
    "shuffled": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": True},
    "compressed": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": WEIGHTS}},
        "ignore": ["lm_head"],
    },
}


def quantized(weight, layout):
    outputs, inputs = weight.shape
    groups = (torch.randperm(inputs) if layout == "shuffled" else torch.arange(inputs)) // GROUP
    peaks = weight[:, groups.argsort()].view(outputs, -1, GROUP).abs().amax(-1)
    scales = (peaks / 7 + 1e-4).half()
    zeros = torch.full(scales.shape, 8) if layout == "gptq" else torch.randint(6, 11, scales.shape)
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15).int()
    if layout == "awq":
        parts = {"qweight": awq_pack(levels.T, 4, inputs, outputs), "scales": scales.T}
        parts["qzeros"] = awq_pack(zeros.T, 4, *zeros.T.shape)
    elif layout == "compressed":
        parts = {"weight_packed": pack_to_int32((levels - 8).to(torch.int8), 4)}
        parts["weight_zero_point"] = pack_to_int32((zeros - 8).to(torch.int8), 4, packed_dim=0)
        parts |= {"weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    else:
        parts = {"qweight": gptq_pack(levels.T, 4, inputs, outputs), "scales": scales.T}
        parts |= {"qzeros": pack_cols(zeros.T - 1, 4, *zeros.T.shape), "g_idx": groups.int()}
    return parts, (levels - zeros[:, groups]) * scales[:, groups].float()


torch.manual_seed(0)
for layout, quantization in CONFIGS.items():
    packed, floats = (load_file(SOURCE / "model.safetensors") for _ in range(2))
    for name in [each for each in packed if each.endswith("_proj.weight")]:
        parts, floats[name] = quantized(packed.pop(name).float(), layout)
        packed |= {name.removesuffix("weight") + k: each.contiguous() for k, each in parts.items()}
    for folder, tensors in ((OUT / layout, packed), (OUT / f"{layout}-floats", floats)):
        shutil.copytree(SOURCE, folder)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((SOURCE / "config.json").read_text())
    (OUT / layout / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization})
    )
