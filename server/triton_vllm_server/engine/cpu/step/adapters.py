"""Packs the adapters that vLLM has loaded, and keeps them for as long as it does."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from triton_vllm_server.engine.cpu.kernels import formats
from triton_vllm_server.engine.cpu.kernels.memory import Record, address_of
from triton_vllm_server.engine.cpu.kernels.product import FACTORS
from triton_vllm_server.engine.cpu.step.plan import Plan, Site
from triton_vllm_server.engine.cpu.step.weights import as_floats


class Adapters:
    def __init__(self, plan: Plan, model: Any, manager: Any) -> None:
        self._plan, self._model, self._manager = plan, model, manager
        self._packed: dict[int, tuple[int, Any]] = {}  # an address, and what keeps it valid

    def addresses(self, requests: Iterable[Any]) -> dict[int, int]:
        """By adapter id. They hold until the next call."""
        wanted = {request.lora_int_id: request for request in requests}
        if wanted.keys() - self._packed.keys():
            for id in self._packed.keys() - wanted.keys() - self._manager.list_adapters():
                del self._packed[id]
            for id in wanted.keys() - self._packed.keys():
                self._packed[id] = self._pack(wanted[id])
        return {id: self._packed[id][0] for id in wanted}

    def _pack(self, request: Any) -> tuple[int, Any]:
        self._manager.add_adapter(request)  # which puts it in a slot of each layer
        slot = self._manager._adapter_manager.lora_index_to_id.index(request.lora_int_id)
        factors = [self._factors(site, slot) for site in self._plan.sites]
        table = np.array([each.address if each else 0 for each in factors], np.int64)
        return address_of(table), (table, factors)

    def _factors(self, site: Site, slot: int) -> Record | None:
        """One pair of matrices for all the parts of a fused layer, less the ranks that are zero."""
        layer = self._model.get_submodule(site.name)
        if not hasattr(layer, "lora_a_stacked"):
            return None
        downs, ups = layer.lora_a_stacked, layer.lora_b_stacked
        if isinstance(downs, torch.Tensor):
            downs, ups = [downs], [ups]
        down = torch.cat([each[slot, 0] if site.matrix else each[slot].T for each in downs])
        up = torch.block_diag(*(each[slot, 0] for each in ups))
        if not (used := down.any(1) & up.any(0)).any():
            return None
        down, up, weights = down[used], up[:, used], self._plan.weights
        if site.matrix is None:
            return FACTORS(down=as_floats(down.T), up=as_floats(up.T), rank=len(down))
        up = torch.nn.functional.pad(up, (0, 0, 0, site.matrix.outputs - len(up)))  # or cut
        is_quantized = site.matrix.operand == formats.INT8
        format = formats.INT8 if is_quantized else weights.float_format  # for the same operand
        packed = {"down": weights.pack(down, format), "up": weights.pack(up, weights.float_format)}
        return FACTORS(rank=len(down), **packed)
