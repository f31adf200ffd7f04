"""Packs vLLM's weights for our products as they load, and frees the originals."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, Final

import numpy as np
import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from triton_vllm_server.engine.checkpoint.quantized.grids import Grid, grid_of
from triton_vllm_server.engine.cpu.kernels import formats
from triton_vllm_server.engine.cpu.kernels.matrices import Matrix
from triton_vllm_server.engine.cpu.kernels.memory import Arena
from triton_vllm_server.engine.cpu.kernels.processor import HAS_BFLOAT16
from triton_vllm_server.engine.cpu.kernels.team import Team

_ROWS_AT_ONCE: Final = 1024
_FLOAT32_ROUNDING: Final = 2**-24
_WIDENED: Final = {
    torch.bfloat16: formats.WIDENED_BFLOAT16,
    torch.float16: formats.FLOAT16,
    torch.float32: formats.FLOAT32,
}
_GRIDDED: Final = {
    Grid.SYMMETRIC_4: formats.INT4,
    Grid.AFFINE_4: formats.AFFINE_INT4,
    Grid.BITS_8: formats.INT8,
}


def as_floats(tensor: Any) -> Any:
    return None if tensor is None else np.ascontiguousarray(tensor.detach().float().numpy())


def is_unquantized(layer: Any) -> bool:
    method = getattr(layer, "quant_method", None)
    return method is None or type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)


def narrowest_type(weight: Any) -> Any:
    """Most checkpoints have 16 bits, and reading 32 would double a step's time for nothing."""

    def holds(dtype: Any, rows: Any) -> bool:
        return bool((rows.to(dtype).float() - rows).norm() <= _FLOAT32_ROUNDING * rows.norm())

    for dtype in (torch.bfloat16, torch.float16) if weight.dtype is torch.float32 else ():
        if all(holds(dtype, rows) for rows in weight.detach().split(_ROWS_AT_ONCE)):
            return dtype
    return weight.dtype


class Weights:
    def __init__(self, team: Team, dtype: Any, bits: int | None) -> None:
        self.team, self.bits = team, bits
        is_native = dtype is torch.bfloat16 and HAS_BFLOAT16
        self.float_format = formats.BFLOAT16 if is_native else _WIDENED[dtype]
        """Of the KV cache and of adapters."""
        self._arena = Arena()
        self._matrices: dict[Any, Matrix] = {}  # by parameter, which two layers may share

    def is_packed(self, weight: Any) -> bool:
        return weight in self._matrices

    def matrix(
        self, weight: Any, *, is_head: bool = False, keeps: bool = False, grid: Grid = Grid.NONE
    ) -> Matrix:
        """Four bits would cost the output layer more quality than all the others."""
        if weight not in self._matrices:
            if self.bits:
                format = formats.INT4 if self.bits == 4 and not is_head else formats.INT8
            elif grid in _GRIDDED:
                format = _GRIDDED[grid]
            elif self.float_format == formats.BFLOAT16:
                format = formats.BFLOAT16
            else:
                format = _WIDENED[narrowest_type(weight)]
            is_gridded = format == _GRIDDED.get(grid)
            self._matrices[weight] = self.pack(
                weight, format, self._arena.take, is_gridded=is_gridded
            )
            if not keeps:
                weight.data = weight.data.new_empty(0)
        return self._matrices[weight]

    def pack(self, weight: Any, format: int, *allocate: Any, is_gridded: bool = False) -> Matrix:
        return Matrix(
            self.team,
            lambda rows: as_floats(weight[rows]),
            weight.shape,
            format,
            *allocate,
            is_gridded=is_gridded,
        )

    def table(self, weight: Any) -> Any:
        """For `lookup`: the output layer's matrix, if that shares the weight."""
        if weight in self._matrices:
            return self._matrices[weight]
        weight.data = narrow = weight.data.to(narrowest_type(weight))
        return (narrow.view(torch.uint16) if narrow.dtype is torch.bfloat16 else narrow).numpy()

    def pack_on_arrival(self, layers: Iterable[Any]) -> None:
        """So that loading never holds more than a few of the checkpoint's matrices."""
        for layer in layers:
            if isinstance(layer, LinearBase) and layer.tp_size == 1:
                layer.weight.weight_loader = self._then_packing(layer.weight)

    def pack_tables_on_arrival(self, layers: Iterable[Any]) -> None:
        """Those that come quantized. Only a plan can look a row up in them."""
        for weight in {each.weight for each in layers if isinstance(each, VocabParallelEmbedding)}:
            weight.weight_loader = self._then_packing(weight, is_table=True)

    def _then_packing(self, weight: Any, *, is_table: bool = False) -> Callable[..., Any]:
        load, missing, grids = weight.weight_loader, weight.numel(), list[Grid]()

        def load_and_pack(parameter: Any, part: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal missing
            grids.append(grid_of(part))
            if is_gridded := grids[-1] in _GRIDDED:
                weight.data = weight.data.float()  # fewer bits would move it off its grid
            loaded = load(parameter, part, *args, **kwargs)
            missing -= part.numel()
            if is_gridded if is_table else not missing:
                self.matrix(weight, is_head=is_table, grid=max(grids))
            return loaded

        load_and_pack.__name__ = getattr(load, "__name__", "")
        return load_and_pack


def take_over(layer: Any, prepare: Callable[[Any], None], apply: Any = None) -> None:
    """Puts `prepare` in place of vLLM's own packing, and `apply` in place of its product."""
    if hasattr(layer, "quant_method"):
        layer.quant_method = method = copy.copy(layer.quant_method)
        method.process_weights_after_loading, method.apply = prepare, apply or method.apply
