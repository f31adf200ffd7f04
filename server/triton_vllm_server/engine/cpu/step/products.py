"""Our products within PyTorch, for the layers that are in no plan.

They take over where they read fewer bytes: with `weight_bits`, and for 16-bit weights in float32.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
from vllm.model_executor.layers.linear import LinearBase

from triton_vllm_server.engine.cpu.kernels.matrices import Matrix
from triton_vllm_server.engine.cpu.kernels.memory import reserve, round_up
from triton_vllm_server.engine.cpu.kernels.operand import convert, operand_stride
from triton_vllm_server.engine.cpu.kernels.processor import PANEL
from triton_vllm_server.engine.cpu.kernels.product import product
from triton_vllm_server.engine.cpu.kernels.program import PASS_ROWS, Program, Rows, bare_rows
from triton_vllm_server.engine.cpu.step.weights import (
    Weights,
    is_unquantized,
    narrowest_type,
    take_over,
)


def replace_products(modules: Iterable[Any], weights: Weights, *, is_quantized: bool) -> None:
    layers = [e for e in modules if hasattr(e, "quant_method") and is_unquantized(e)]
    layers = [each for each in layers if hasattr(each, "weight") and each.weight.ndim == 2]
    for layer in layers:
        take_over(layer, functools.partial(_prepare, weights, layer.quant_method))
    if weights.bits or is_quantized:
        weights.pack_on_arrival(layers)


def _prepare(weights: Weights, usual: Any, layer: Any) -> None:
    weight, is_head = layer.weight, not isinstance(layer, LinearBase)
    is_due = weights.bits or weights.is_packed(weight)
    if weight.is_meta or not (is_due or narrowest_type(weight) is not weight.dtype):
        usual.process_weights_after_loading(layer)
        return
    made = functools.cache(
        lambda: _Product(weights, weights.matrix(weight, is_head=is_head, keeps=is_head))
    )
    layer.quant_method.apply = lambda _, x, bias=None: made()(x, bias)
    if not is_head:  # most tables are only ever looked up in
        made()


class _Product:
    _operand: Any = reserve(0, np.uint8)

    def __init__(self, weights: Weights, matrix: Matrix) -> None:
        self._inputs, self._outputs = matrix.inputs, matrix.outputs
        self._padded = round_up(matrix.outputs, PANEL)
        stride = operand_stride(matrix.inputs, matrix.operand)
        if len(_Product._operand) < 2 * PASS_ROWS * stride:
            _Product._operand = reserve(2 * PASS_ROWS * stride, np.uint8)
        self._operand = _Product._operand
        operand = Rows(self._operand.ctypes.data, stride, matrix.inputs)
        self._convert = convert(Rows(0, 4 * matrix.inputs, matrix.inputs), operand, matrix.operand)
        self._multiply = product(operand, matrix, None, Rows(0, 4 * self._padded, matrix.outputs))
        self._program = Program(weights.team, [self._convert, self._multiply])

    def __call__(self, x: Any, bias: Any) -> Any:
        rows = x.float().contiguous()
        count = rows.numel() // self._inputs
        out = rows.new_empty(*x.shape[:-1], self._padded)
        for first in range(0, count, PASS_ROWS):
            self._convert.fields["x"] = rows.data_ptr() + 4 * first * self._inputs
            self._multiply.fields["out"] = out.data_ptr() + 4 * first * self._padded
            self._program.run(bare_rows(min(count - first, PASS_ROWS)))
        if self._padded != self._outputs:
            out = out[..., : self._outputs].contiguous()
        return (out if bias is None else out.add_(bias)).to(x.dtype)
