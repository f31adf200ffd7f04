"""Reads once what several prompts of a step have in common after their last cached block.

The prefix cache shares only whole blocks. The labels of one prompt, its `n` choices and the rows of
a job would each read the rest again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from triton_vllm_server.engine.cpu.kernels.cache import FOLLOWER
from triton_vllm_server.engine.cpu.kernels.memory import Record, round_up
from triton_vllm_server.engine.cpu.step.requests import Request


@contextlib.contextmanager
def shared_rows(batch: list[Request], spans: Any, block: int) -> Iterator[None]:
    """Cuts them off the followers' spans. Meanwhile a leader fills its followers' blocks too."""
    leaders: dict[int, tuple[Request, int]] = {}  # with its end, by the block that it goes on from
    links: list[tuple[Request, Record]] = []
    for place in np.flatnonzero(spans[:, 2] > 1).tolist():
        request = batch[place]
        if request.media or request.sampling.prompt_logprobs is not None:
            continue
        first, end = request.computed, request.computed + int(spans[place, 2])
        # To have a block in common is to have the same beginning, adapter and cache salt.
        if first and not first % block and (found := leaders.get(_before(request, first, block))):
            leader, most = found[0], min(found[1], end - len(request.drafts) - 1)
            is_other = leader.tokens[first:most] != request.tokens[first:most]
            request.computed += int(np.append(is_other, True).argmax())
            spans[place, 1:] = request.computed, end - request.computed
            others = int(leader.record.fields["followers"])
            link = FOLLOWER(blocks=request.blocks, first=first, end=request.computed, next=others)
            leader.record.fields["followers"] = link.address
            links.append((leader, link))
        for start in range(round_up(request.computed or 1, block), end, block):
            leaders.setdefault(_before(request, start, block), (request, end))
        leaders.pop(0, None)  # it stands for any block that has left a sliding window
    try:
        yield
    finally:
        for leader, _ in links:
            leader.record.fields["followers"] = 0


def _before(request: Request, position: int, block: int) -> int:
    return int(request.blocks[position // block - 1, 0])
