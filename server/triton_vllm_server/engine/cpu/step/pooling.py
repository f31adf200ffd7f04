"""Ends a step of a model that embeds or classifies, through vLLM's own pooler."""

from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from triton_vllm_server.engine.cpu.step.plan import Plan
from triton_vllm_server.engine.cpu.step.requests import Request


class Pooling:
    def __init__(self, plan: Plan, model: Any, adapters: Any) -> None:
        self._plan, self._pooler, self._adapters = plan, model.pooler, adapters

    def begin(self, request: Request) -> None:
        self._pooler.get_pooling_updates(request.pooling.task).apply(request.pooling)
        request.state = PoolingStates()

    @torch.inference_mode()  # type: ignore[untyped-decorator]
    def take(self, batch: list[Request], spans: Any) -> Any:
        counts, ends = spans[:, 2].copy(), spans[:, 1] + spans[:, 2]
        lengths, tokens = np.array([each.length for each in batch]), None
        if any(each.pooling.requires_token_ids for each in batch):
            prompts = [torch.from_numpy(each.tokens[: each.length]).long() for each in batch]
            tokens = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True)
        params, states = [each.pooling for each in batch], [each.state for each in batch]
        metadata = PoolingMetadata(torch.from_numpy(lengths), tokens, tokens, params, states)
        metadata.build_pooling_cursor(counts, torch.from_numpy(ends), device=torch.device("cpu"))
        if self._adapters:
            self._adapt_the_classifier(batch)
        hidden = torch.from_numpy(self._plan.hidden[: counts.sum()].copy())  # outputs may view it
        outputs = self._pooler(hidden_states=hidden, pooling_metadata=metadata)
        ids, are_whole = [each.id for each in batch], (ends == lengths).tolist()
        return ModelRunnerOutput(
            ids,
            {id: place for place, id in enumerate(ids)},
            pooler_output=[
                output if is_whole else None
                for output, is_whole in zip(outputs, are_whole, strict=True)
            ],
        )

    def _adapt_the_classifier(self, batch: list[Request]) -> None:
        from vllm.lora.layers import LoRAMapping  # which is slow to import

        ids = tuple(each.lora.lora_int_id if each.lora else 0 for each in batch)
        wanted = {each.lora for each in batch if each.lora}
        self._adapters.set_active_adapters(wanted, LoRAMapping(ids, ids, is_prefill=True))
