"""`weight_bits` 8: products of 8-bit weights and 8-bit inputs, by vLLM's AMX kernel or FBGEMM.

A few of a token's values are far larger than the rest, and would leave those no precision. So the
inputs are first rotated by a Hadamard matrix, which spreads each value over its neighbours. The
weights are rotated alike, which keeps the product.
"""

import argparse
import functools
import math
import warnings
from typing import Any, Final

import torch

from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.patches.cpu_shortcuts import kernel, knows_kernels
from triton_vllm_server.engine.patches.cpu_weights import Multiply, has_fbgemm

_ROTATED_TOGETHER: Final = 64
_TILE: Final = 32
_SMALLEST_SCALE: Final = 1e-20


def check_int8(args: argparse.Namespace, model: Any) -> None:
    obstacles = {
        "needs an x86-64 processor with AVX2": not has_fbgemm(),
        "is for dense models on a CPU, and this one has experts": model.get_num_experts(),
        "cannot be compiled on a CPU: it needs enforce_eager, and no pipeline parallelism": (
            not args.enforce_eager
        ),
        "cannot go with a worker_cls of your own": args.worker_cls != "auto",
    }
    for words, is_there in obstacles.items():
        if is_there:
            raise SettingsError(f"model.json: weight_bits {words}")


def has_amx() -> bool:
    return knows_kernels() and bool(torch.cpu._is_amx_tile_supported())


def pack_int8(weight: Any) -> Multiply:
    width = math.gcd(weight.shape[1], _ROTATED_TOGETHER)
    rotated = (weight.float().reshape(-1, width) @ _hadamard(width)).view(weight.shape)
    scales = rotated.abs().amax(1).clamp_min(_SMALLEST_SCALE) / 127
    is_tiled = not any(size % _TILE for size in weight.shape)
    pack = _by_amx if weight.dtype is torch.bfloat16 and is_tiled and has_amx() else _by_fbgemm
    return pack(rotated, scales, width)


def _by_amx(rotated: Any, scales: Any, width: int) -> Multiply:
    """This kernel gives each token a scale of its own."""
    pack, multiply = kernel("convert_weight_packed"), kernel("int8_scaled_mm_with_quant")
    packed = pack(rotated.div_(scales[:, None]).round_().to(torch.int8))
    rotate, rotation = kernel("weight_packed_linear"), pack(_hadamard(width).bfloat16())

    def product(inputs: Any) -> Any:
        pieces = inputs.reshape(-1, width)
        rotate(rows := torch.empty_like(pieces), pieces, rotation, None, True)
        rows = rows.view(-1, inputs.shape[-1])
        outputs = multiply(rows, packed, scales, None, inputs.dtype, True)
        return outputs if inputs.ndim == 2 else outputs.view(*inputs.shape[:-1], -1)

    return product


def _by_fbgemm(rotated: Any, scales: Any, width: int) -> Multiply:
    rotation = _hadamard(width)
    zeros = torch.zeros(len(scales), dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):  # that quantized tensors are deprecated
        quantized = torch.quantize_per_channel(rotated, scales.double(), zeros, 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(quantized, None)
    multiply = torch.ops.quantized.linear_dynamic.default._op
    # Without VNNI, sums are taken in 16 bits, which only 7-bit inputs cannot overflow.
    is_7_bit = not torch.cpu._is_vnni_supported()

    def product(inputs: Any) -> Any:
        rows = torch.mm(inputs.float().reshape(-1, width), rotation).view(inputs.shape)
        # FBGEMM takes one scale for the batch. No token's size, or NaN, may blur the others.
        sizes = rows.abs().amax(-1, keepdim=True)
        scaled = rows.div_(sizes).nan_to_num_(0)
        return multiply(scaled, packed, is_7_bit).mul_(sizes).to(inputs.dtype)

    return product


@functools.cache
def _hadamard(size: int) -> Any:
    if size == 1:
        return torch.ones(1, 1, dtype=torch.float32)
    signs = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32)
    return torch.kron(signs / math.sqrt(2), _hadamard(size // 2))
