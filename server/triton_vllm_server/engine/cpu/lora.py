"""Mends two faults of vLLM's LoRA code on a CPU. Runs in the engine's process.

Rows of the base model carry the slot -1, which the CPU kernels read as the last slot, so they
get that slot's adapter once it is filled. A spare slot would not last, as adapters come and go.

Prompt logprobs put a row for each prompt token through the output layer, which expects a row for
each request. The shapes clash and the engine dies.
"""

from collections.abc import Callable
from typing import Any

import torch
from vllm.lora.ops.torch_ops import lora_ops
from vllm.lora.punica_wrapper import punica_cpu

from triton_vllm_server.engine import internals

_scored_token: int | None = None
"""While a prompt is being scored, the place of its first token in the batch."""


def mend_lora() -> None:
    for name in ("bgmv_expand", "bgmv_expand_slice"):
        mended = _sparing_base_rows(getattr(lora_ops, name))
        setattr(lora_ops, name, mended)
        setattr(punica_cpu, name, mended)
    punica_cpu.PunicaWrapperCPU.add_lora_logits = _add_lora_logits
    if runner := internals.find("GPUModelRunner"):
        runner._get_prompt_logprobs_dict = _one_prompt_at_a_time(runner._get_prompt_logprobs_dict)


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


def _add_lora_logits(
    self: Any, y: Any, x: Any, lora_a: Any, lora_b: Any, scale: float, **_: Any
) -> None:
    """By adapter, where vLLM copies the vocabulary-wide weights once for each row."""
    y, x = y.view(-1, y.shape[-1]), x.view(-1, x.shape[-1])
    if _scored_token is None:
        slots = self.sampler_indices
    else:
        slots = self.token_lora_indices[_scored_token].expand(len(x))
    width = min(y.shape[1], lora_b.shape[-2])
    for slot in slots[slots >= 0].unique().tolist():
        rows = torch.nonzero(slots == slot).squeeze(1)
        shrunk = x[rows].to(lora_a.dtype) @ lora_a[slot, 0].T * scale
        y[rows, :width] += (shrunk @ lora_b[slot, 0, :width].T).to(y.dtype)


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
