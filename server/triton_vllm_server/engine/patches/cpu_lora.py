"""LoRA in vLLM's own step on a CPU: quicker products, and two mended faults.

vLLM copies an adapter's matrices once for each row of the batch, in every layer, adapted or not.
Here each adapter's rows are multiplied together, by only those parts of it that are not zero.

Rows of the base model carry the slot -1, which vLLM's kernels read as the last slot, so they get
that slot's adapter once it is filled. A spare slot would not last, as adapters come and go.

Prompt logprobs put a row for each prompt token through the output layer, which expects a row for
each request. The shapes clash and the engine dies.
Every release needs it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu

from triton_vllm_server.engine import internals

Groups = list[tuple[int, Any]]
"""Each slot in use, and its rows of the batch: None for all of them."""

_factors: dict[tuple[int, int], tuple[Any, Any] | None] = {}
"""By a layer's stack of adapters and a slot. See `_compact`."""
_scored_token: int | None = None
"""While a prompt is being scored, the place of its first token in the batch."""


def mend_lora() -> None:
    for name in ("bgmv_expand", "bgmv_expand_slice"):
        mended = _sparing_base_rows(getattr(lora_ops, name))
        setattr(lora_ops, name, mended)
        setattr(punica_cpu, name, mended)
    punica = punica_cpu.PunicaWrapperCPU
    punica.groups = []
    punica.update_metadata = _grouping_rows(punica.update_metadata)
    punica.add_lora_linear = _add_lora_linear
    punica.add_lora_logits = _add_lora_logits
    LoRAModelManager.activate_adapter = _forgetting_factors(LoRAModelManager.activate_adapter)
    if runner := internals.find("GPUModelRunner"):
        runner._get_prompt_logprobs_dict = _one_prompt_at_a_time(runner._get_prompt_logprobs_dict)


def _add_lora_linear(
    self: Any, y: Any, x: Any, lora_a: Any, lora_b: Any, scale: float, *_: Any, **__: Any
) -> None:
    _add(y, x, lora_a, lora_b, scale, self.groups)


def _add_lora_logits(
    self: Any, y: Any, x: Any, lora_a: Any, lora_b: Any, scale: float, **_: Any
) -> None:
    scored = _scored_token
    slots = self.sampler_indices if scored is None else self.token_lora_indices[scored, None]
    _add(y, x, [lora_a], [lora_b], scale, _group(slots))


def _add(
    y: Any, x: Any, lora_a: Sequence[Any], lora_b: Sequence[Any], scale: float, groups: Groups
) -> None:
    for slot, rows in groups:
        if (key := (id(lora_a[0]), slot)) not in _factors:
            _factors[key] = _compact(lora_a, lora_b, slot, y)
        if factors := _factors[key]:
            down, up = factors
            if y.ndim != 2 or x.ndim != 2 or x.dtype is not y.dtype:
                y, x = y.view(-1, y.shape[-1]), x.reshape(-1, x.shape[-1]).to(y.dtype)
            if rows is None:
                y.addmm_(x.mm(down), up, alpha=scale)
            else:
                y.index_add_(0, rows, x.index_select(0, rows).mm(down).mm(up), alpha=scale)


def _compact(
    lora_a: Sequence[Any], lora_b: Sequence[Any], slot: int, y: Any
) -> tuple[Any, Any] | None:
    """One pair of matrices for all of a fused layer's parts, less the ranks that add nothing."""
    down = torch.cat([each[slot, 0] for each in lora_a])
    up = torch.block_diag(*(each[slot, 0].T for each in lora_b))
    if not (used := down.any(1) & up.any(1)).any():
        return None
    up = torch.nn.functional.pad(up[used], (0, y.shape[-1] - up.shape[1]))  # or cut
    return down[used].to(y.dtype).T, up.to(y.dtype)


def _group(slots: Any) -> Groups:
    found = slots.unique().tolist()
    return [
        (slot, torch.nonzero(slots == slot).squeeze(1) if len(found) > 1 else None)
        for slot in found
        if slot >= 0
    ]


def _grouping_rows(update: Callable[..., None]) -> Callable[..., None]:
    def mended(punica: Any, *args: Any, **kwargs: Any) -> None:
        update(punica, *args, **kwargs)
        punica.groups = _group(punica.token_lora_indices)

    return mended


def _forgetting_factors(activate: Callable[[Any, int], bool]) -> Callable[[Any, int], bool]:
    def mended(manager: Any, lora_id: int) -> bool:
        if is_new := activate(manager, lora_id):
            filled = manager.lora_index_to_id.index(lora_id)
            for key in [(stack, slot) for stack, slot in _factors if slot == filled]:
                del _factors[key]
        return is_new

    return mended


def _sparing_base_rows(expand: Callable[..., None]) -> Callable[..., None]:
    def mended(inputs: Any, weights: Any, output: Any, slots: Any, *args: Any, **kw: Any) -> None:
        rows = torch.nonzero(slots >= 0).squeeze(1)
        if len(rows) == len(slots):
            expand(inputs, weights, output, slots, *args, **kw)
        elif len(rows):
            adapted = output[rows]
            expand(inputs[rows], weights, adapted, slots[rows], *args, **kw)
            output[rows] = adapted

    return mended


def _one_prompt_at_a_time(score: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    def mended(runner: Any, hidden_states: Any, scheduled: dict[str, int]) -> dict[str, Any]:
        global _scored_token
        scores: dict[str, Any] = {}
        for request in [each for each in runner.num_prompt_logprobs if each in scheduled]:
            row = runner.input_batch.req_id_to_index[request]
            _scored_token = int(runner.query_start_loc.np[row])
            scores |= score(runner, hidden_states, {request: scheduled[request]})
        _scored_token = None
        return scores

    return mended
