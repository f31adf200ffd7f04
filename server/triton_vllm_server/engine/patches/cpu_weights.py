"""Packs the weights of linear layers as they load. Runs in the engine's process.

With few streams, a step's time goes into reading the weights from memory. Most checkpoints have
16-bit weights, so widening them to float32 doubles that time and adds nothing. FBGEMM, a part of
PyTorch, widens them in registers instead.
Every release needs it.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers import utils

Multiply = Callable[[Any], Any]
"""Takes inputs of two or more dimensions to their product with a matrix."""
Pack = Callable[[Any], Multiply | None]
"""Packs a matrix, or leaves it to vLLM."""

_FLOAT32_ROUNDING = 2**-24


def has_fbgemm() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines


def pack_on_load(pack: Pack) -> None:
    dispatch_as_vllm = utils.dispatch_cpu_unquantized_gemm

    def dispatch_now(layer: Any, remove_weight: bool) -> None:
        weight = layer.weight.detach()
        is_matrix = not weight.is_meta and weight.ndim == 2 and weight.numel()
        if not (multiply := is_matrix and pack(weight)):
            dispatch_as_vllm(layer, remove_weight)
            return
        layer.cpu_linear = _as_linear(multiply)
        if remove_weight:
            empty = torch.empty(0, dtype=weight.dtype)
            layer.weight = torch.nn.Parameter(empty, requires_grad=False)

    def dispatch(layer: Any, remove_weight: bool) -> None:
        def at_first_use(*operands: Any) -> Any:
            dispatch_now(layer, remove_weight)
            return layer.cpu_linear(*operands)

        # Most embedding tables are only ever looked up in, and a packed copy would be wasted.
        if type(layer).__name__ == "VocabParallelEmbedding":
            layer.cpu_linear = at_first_use
        else:
            dispatch_now(layer, remove_weight)

    utils.dispatch_cpu_unquantized_gemm = dispatch


def pack_float16(weight: Any) -> Multiply | None:
    """Only where narrowing changes a matrix by less than float32's own rounding would."""
    if weight.dtype != torch.float32 or not has_fbgemm():
        return None
    if not weight.half().float().sub_(weight).norm() <= _FLOAT32_ROUNDING * weight.norm():
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default._op
    return lambda inputs: multiply(inputs, packed)


def _as_linear(multiply: Multiply) -> Callable[[Any, Any, Any], Any]:
    def linear(inputs: Any, _: Any, bias: Any) -> Any:
        product = multiply(inputs) if inputs.ndim > 1 else multiply(inputs[None])[0]
        return product if bias is None else product.add_(bias)

    return linear
