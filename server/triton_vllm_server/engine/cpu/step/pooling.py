"""Ends a step of a model that embeds or classifies, through vLLM's own pooler."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from triton_vllm_server.engine.bundles import LENGTHS
from triton_vllm_server.engine.cpu.kernels.memory import address_of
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
        parts = [_Parts(*pair) for pair in zip(batch, spans, strict=True)]
        owners = [each.request for each in parts for _ in each.lengths]
        spans = np.concatenate([each.spans for each in parts])
        self._plan.body.run(spans)
        if self._adapters:
            self._adapt_the_classifier(owners)
        hidden = torch.from_numpy(self._plan.hidden[: spans[:, 2].sum()].copy())  # outputs view it
        metadata = _metadata(parts, owners, spans)
        outputs = iter(self._pooler(hidden_states=hidden, pooling_metadata=metadata))
        ids = [each.id for each in batch]
        return ModelRunnerOutput(
            ids,
            {id: place for place, id in enumerate(ids)},
            pooler_output=[each.output_from(outputs) for each in parts],
        )

    def _adapt_the_classifier(self, batch: list[Request]) -> None:
        from vllm.lora.layers import LoRAMapping  # which is slow to import

        ids = tuple(each.lora.lora_int_id if each.lora else 0 for each in batch)
        wanted = {each.lora for each in batch if each.lora}
        self._adapters.set_active_adapters(wanted, LoRAMapping(ids, ids, is_prefill=True))


class _Parts:
    """The inputs of one request: itself, or those of its bundle."""

    def __init__(self, request: Request, span: Any) -> None:
        self.request, self.spans = request, span[None]
        self.lengths = (request.pooling.extra_kwargs or {}).get(LENGTHS, [request.length])
        self._is_whole = span[1] + span[2] == request.length
        if (count := len(self.lengths)) > 1:
            self._sequences = sequences = np.repeat(request.record.fields, count)
            sequences["tokens"] += request.tokens.itemsize * (
                np.cumsum(self.lengths) - self.lengths
            )
            addresses = address_of(sequences) + sequences.itemsize * np.arange(count)
            self.spans = np.column_stack([addresses, np.zeros(count, np.int64), self.lengths])

    def tokens(self) -> Any:
        return torch.from_numpy(self.request.tokens[: self.request.length]).split(self.lengths)

    def output_from(self, outputs: Iterator[Any]) -> Any:
        own = list(itertools.islice(outputs, len(self.lengths)))
        return torch.stack(own) if len(own) > 1 else own[0] if self._is_whole else None


def _metadata(parts: list[_Parts], owners: list[Request], spans: Any) -> Any:
    lengths, tokens = torch.tensor([length for each in parts for length in each.lengths]), None
    params, states = [each.pooling for each in owners], [each.state for each in owners]
    if any(each.requires_token_ids for each in params):
        prompts = [prompt.long() for each in parts for prompt in each.tokens()]
        tokens = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True)
    metadata = PoolingMetadata(lengths, tokens, tokens, params, states)
    ends = torch.from_numpy(spans[:, 1] + spans[:, 2])
    metadata.build_pooling_cursor(spans[:, 2].copy(), ends, device=torch.device("cpu"))
    return metadata
