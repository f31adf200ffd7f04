"""Float32 arithmetic on weights that stay in 16 bits. Runs in the engine's process.

With few streams, a step's time goes into reading the weights from memory. Most checkpoints have
16-bit weights, so widening them doubles that time and adds nothing. FBGEMM, a part of PyTorch,
widens them in registers instead.
"""

from typing import Any

import torch
from vllm.model_executor.layers import utils

_FLOAT32_ROUNDING = 2**-24


def pack_weights_on_load() -> None:
    if "fbgemm" not in torch.backends.quantized.supported_engines:
        return
    dispatch_as_vllm = utils.dispatch_cpu_unquantized_gemm

    def dispatch(layer: Any, remove_weight: bool) -> None:
        if not _fits_float16(layer.weight):
            dispatch_as_vllm(layer, remove_weight)
            return
        layer.cpu_linear = _PackedLinear(layer.weight)
        if remove_weight:
            layer.weight = torch.nn.Parameter(torch.empty(0), requires_grad=False)

    utils.dispatch_cpu_unquantized_gemm = dispatch


def _fits_float16(weight: Any) -> bool:
    """Whether narrowing changes a matrix by less than float32's own rounding would."""
    if weight.is_meta or weight.ndim != 2 or weight.dtype != torch.float32 or not weight.numel():
        return False
    change = weight.half().float().sub_(weight)
    return bool(change.norm() <= _FLOAT32_ROUNDING * weight.norm())


class _PackedLinear:
    def __init__(self, weight: Any) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.detach(), None)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default

    def __call__(self, inputs: Any, _: Any, bias: Any) -> Any:
        if inputs.ndim == 1:
            return self(inputs[None], _, bias)[0]
        product = self._multiply(inputs, self._packed)
        return product if bias is None else product.add_(bias)
