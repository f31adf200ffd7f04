"""Takes the scheduler's steps in place of vLLM's model runner, which costs milliseconds a step."""

import operator
import random
from typing import Any

import numpy as np
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

from triton_vllm_server.engine.cpu.step.adapters import Adapters
from triton_vllm_server.engine.cpu.step.generating import Generating
from triton_vllm_server.engine.cpu.step.media import Media
from triton_vllm_server.engine.cpu.step.plan import Plan
from triton_vllm_server.engine.cpu.step.pooling import Pooling
from triton_vllm_server.engine.cpu.step.requests import Request


class Runner:
    def __init__(self, plan: Plan, config: Any, usual: Any) -> None:
        """vLLM's `usual` runner has loaded the model, and goes on loading its adapters."""
        self._plan, self._context = plan, config.model_config.max_model_len
        self._seeds = random.Random(config.model_config.seed)
        self._requests: dict[str, Request] = {}
        model, manager = usual.get_model(), config.lora_config and usual.lora_manager
        self._adapters = Adapters(plan, model, manager) if manager else None
        self._media = Media(plan, model) if config.model_config.is_multimodal_model else None
        is_pooling = config.model_config.runner_type == "pooling"
        self._ending = Pooling(plan, model, manager) if is_pooling else Generating(plan, config)

    def execute_model(self, step: Any) -> Any:
        """None if `sample_tokens` is to follow."""
        self._take_news(step)
        if self._media:
            self._media.prepare(step, self._requests)
        if not (counts := step.num_scheduled_tokens):
            return EMPTY_MODEL_RUNNER_OUTPUT
        batch = list(map(self._requests.__getitem__, counts))
        if self._adapters and (adapted := [each for each in batch if each.lora]):
            addresses = self._adapters.addresses(each.lora for each in adapted)
            for request in adapted:
                request.use_adapter(addresses[request.lora.lora_int_id])
            batch.sort(key=operator.attrgetter("adapter"))  # so that each is read once
        for id, drafts in step.scheduled_spec_decode_tokens.items():
            self._requests[id].add_drafts(drafts)
        spans = np.array([(each.address, each.computed, counts[each.id]) for each in batch])
        return self._ending.take(batch, spans)

    def sample_tokens(self, grammars: Any) -> Any:
        assert isinstance(self._ending, Generating)
        return self._ending.sample(grammars)

    def _take_news(self, step: Any) -> None:
        requests, old = self._requests, step.scheduled_cached_reqs
        for id in step.finished_req_ids:
            requests.pop(id, None)
        for new in step.scheduled_new_reqs:
            requests[new.req_id] = request = Request(new, self._context, self._seeds)
            self._ending.begin(request)
        for id, blocks, computed in zip(
            old.req_ids, old.new_block_ids, old.num_computed_tokens, strict=True
        ):
            requests[id].computed = computed
            if blocks is not None:
                requests[id].add_blocks(blocks, anew=id in old.resumed_req_ids)
        for copy in getattr(step, "kv_cache_block_copies", None) or ():
            self._plan.blocks[copy.dst_block_id] = self._plan.blocks[copy.src_block_id]
