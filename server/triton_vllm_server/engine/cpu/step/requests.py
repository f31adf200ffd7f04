"""What the runner remembers of each request, from the scheduler's news of it."""

import random
from typing import Any, Final

import numpy as np

from triton_vllm_server.engine.cpu.kernels.cache import PAGE
from triton_vllm_server.engine.cpu.kernels.program import SEQUENCE

_GREEDY_BELOW: Final = 1e-5
_AS_GIVEN: Final = (
    *("top_k", "top_p", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


class Request:
    def __init__(self, new: Any, context: int, seeds: random.Random) -> None:
        self.id, self.lora, self.computed = new.req_id, new.lora_request, new.num_computed_tokens
        self.sampling, self.pooling = new.sampling_params, new.pooling_params
        known = getattr(new, "prefill_token_ids", None) or new.prompt_token_ids
        self.prompt_length, self.length = len(new.prompt_token_ids), len(known)
        self.media, self.adapter, self.drafts = new.mm_features, 0, list[int]()
        self.state: Any = None  # the sampler's or the pooler's
        fields: dict[str, Any] = {"prompt_length": self.prompt_length, "second_segment": context}
        longest = self.length
        if params := self.sampling:
            longest = min(self.prompt_length + (params.max_tokens or context), context)
            fields |= {name: getattr(params, name) for name in _AS_GIVEN}
            fields["temperature"] = params.temperature * (params.temperature >= _GREEDY_BELOW)
            fields["seed"] = seeds.getrandbits(63) if params.seed is None else params.seed
        elif self.pooling.extra_kwargs:
            fields["second_segment"] = self.pooling.extra_kwargs.get(
                "compressed_token_type_ids", context
            )
        self.tokens = np.empty(longest + 1, np.int32)
        self.tokens[: self.length] = known
        count = max(
            [longest // PAGE + 2, *map(len, new.block_ids)]
        )  # cross attention may have more
        self.blocks = np.zeros((count, len(new.block_ids)), np.int32)
        if self.media:
            self.given = fields["given"] = np.zeros(longest, np.int64)
        self.record = SEQUENCE(tokens=self.tokens, blocks=self.blocks, **fields)
        self.address = self.record.address
        self.add_blocks(new.block_ids, anew=True)

    def add_blocks(self, groups: Any, *, anew: bool) -> None:
        if anew:
            self._filled = [0] * len(groups)
        for group, numbers in enumerate(groups):
            start, self._filled[group] = self._filled[group], self._filled[group] + len(numbers)
            self.blocks[start : self._filled[group], group] = numbers

    def add_drafts(self, drafts: list[int]) -> None:
        """For one step."""
        self.tokens[self.length : self.length + len(drafts)] = self.drafts = drafts

    def accept(self, sampled: list[int]) -> list[int]:
        """Of the tokens sampled at each draft and after the last, those up to the first miss."""
        if self.drafts:
            pairs = enumerate(zip(self.drafts, sampled, strict=False))
            hits = next((at for at, (draft, token) in pairs if draft != token), len(self.drafts))
            self.drafts, sampled = [], sampled[: hits + 1]
        self.length += len(sampled)
        return sampled

    def use_adapter(self, address: int) -> None:
        if address != self.adapter:
            self.record.fields["adapter"] = self.adapter = address
