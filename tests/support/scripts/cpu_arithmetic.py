"""Loads matrices as the backend's CPU worker does, and prints how each one multiplies."""

import json

import torch
from vllm.model_executor.layers import utils

from triton_vllm_server.engine.cpu import weights

torch.manual_seed(0)
weights.pack_weights_on_load()
values = torch.randn(96, 64) * 0.02
matrices = {
    "bfloat16": values.bfloat16(),
    "float16": values.half(),
    "float32": values,
    "too large": (values * 1e7).bfloat16(),
    "too small": (values * 1e-5).bfloat16(),
}
report = {}
for name, matrix in matrices.items():
    layer = torch.nn.Linear(64, 96, bias=False).requires_grad_(False)
    layer.weight.copy_(matrix)
    utils.dispatch_cpu_unquantized_gemm(layer, remove_weight=True)
    errors = []
    for shape, has_bias in (((64,), False), ((5, 64), True), ((2, 3, 64), False)):
        inputs, bias = torch.randn(shape), matrix[:, 0].float().contiguous() if has_bias else None
        exact = inputs.double() @ matrix.double().T + (bias if has_bias else 0)
        product = layer.cpu_linear(inputs, layer.weight, bias)
        assert product.shape == exact.shape
        errors.append(float((product - exact).norm() / exact.norm()))
    is_packed = isinstance(layer.cpu_linear, weights._PackedLinear)
    report[name] = {"packed": is_packed, "error": max(errors)}
print(json.dumps(report))
