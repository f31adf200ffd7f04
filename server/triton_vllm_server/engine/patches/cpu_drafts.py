"""Gives drafts their request's temperature and `top_p`, under a `speculative_config` on a CPU.

vLLM 0.32 writes them to a copy in integers, and then samples by whatever was in memory.
"""

from typing import Any

import torch
from vllm.v1.sample import rejection_sampler


def mend_sampling_of_drafts() -> None:
    rejection_sampler.expand_batch_to_tokens = _for_each_token


def _for_each_token(x: Any, ends: Any, _: int, replace_from: int = 0, replace_to: int = 0) -> Any:
    counts = torch.diff(ends, prepend=ends.new_zeros(1))
    return x.masked_fill(x == replace_from, replace_to).repeat_interleave(counts)
