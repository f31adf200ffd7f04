"""`top_p` without sorting the whole vocabulary, which takes vLLM over a millisecond a token.

The tokens that are kept are nearly always among the likeliest few hundred.
Every release needs it.
"""

from collections.abc import Callable
from typing import Any, Final

import torch
from vllm.v1.sample.ops import topk_topp_sampler

_CANDIDATES: Final = 256


def spare_the_sort() -> None:
    by_sorting = topk_topp_sampler.apply_top_k_top_p
    topk_topp_sampler.apply_top_k_top_p = lambda logits, k, p: keep_likeliest(
        logits, k, p, by_sorting
    )


def keep_likeliest(logits: Any, k: Any, p: Any, by_sorting: Callable[..., Any]) -> Any:
    """Masks in place. A row with no limit has the vocabulary's size in `k`, and 1 in `p`."""
    vocabulary = logits.shape[1]
    if p is None or vocabulary <= _CANDIDATES:
        return by_sorting(logits, k, p)
    counts = torch.full((len(logits),), vocabulary) if k is None else k.long()
    has_few, has_all = counts < _CANDIDATES, counts >= vocabulary

    top = logits.topk(_CANDIDATES).values
    kth = top.gather(1, counts.clamp_max(_CANDIDATES)[:, None] - 1)
    top.masked_fill_(top < kth, -torch.inf)
    total = torch.where(has_few, top.logsumexp(1), logits.logsumexp(1))
    reached = (top - total[:, None]).exp_().cumsum(1) >= p[:, None]
    last = (~reached).sum(1, keepdim=True).clamp_max_(_CANDIDATES - 1)
    floor = top.gather(1, last).maximum(kth)

    is_whole = has_all & (p >= 1)
    is_settled = has_few | (has_all & ~is_whole & reached[:, -1])
    logits.masked_fill_(logits < floor.masked_fill_(~is_settled[:, None], -torch.inf), -torch.inf)
    if len(rest := torch.nonzero(~is_settled & ~is_whole).squeeze(1)):
        logits[rest] = by_sorting(logits[rest], None if k is None else k[rest], p[rest])
    return logits
