"""Tokens that an answer must begin with, as a hand-over brings them.

They are forced through the grammar's bitmask, which every model runner on every device applies,
unlike a custom logits processor.
"""

from collections.abc import Iterable
from typing import Any, Final

import numpy as np
from vllm.v1.core.sched.output import GrammarOutput

FORCED_TOKENS: Final = "triton_vllm_forced_tokens"
"""A key of `SamplingParams.extra_args`, which callers cannot set."""
_WORD_BITS: Final = 32


def mask_words(config: Any) -> int:
    return -(-int(config.model_config.get_vocab_size()) // _WORD_BITS)


def forced_tokens(request: Any, position: int, count: int) -> list[int]:
    """From that position of its answer on."""
    extras = getattr(request.sampling_params, "extra_args", None)
    return extras.get(FORCED_TOKENS, [])[position : position + count] if extras else []


def with_forced_tokens(grammars: Any, requests: Iterable[Any], step: Any, words: int) -> Any:
    """A request has a row for each of its drafts, and one more."""
    drafts, forced = step.scheduled_spec_decode_tokens, {}

    def rows_of(id: str) -> int:
        return len(drafts.get(id, ())) + 1

    for request in requests:
        if (id := request.request_id) in step.num_scheduled_tokens and not request.is_prefill_chunk:
            # This count includes the step being scheduled, and steps that are still in flight.
            position = request.num_computed_tokens - request.num_prompt_tokens + 1 - rows_of(id)
            if tokens := forced_tokens(request, position, rows_of(id)):
                forced[id] = tokens
    if not forced:
        return grammars
    masks = {}
    if grammars is not None:
        ids, bitmask = grammars.structured_output_request_ids, grammars.grammar_bitmask
        parts = np.split(bitmask, np.cumsum([*map(rows_of, ids)]))
        masks, words = dict(zip(ids, parts, strict=False)), bitmask.shape[1]
    for id, tokens in forced.items():
        rows = masks.setdefault(id, np.full((rows_of(id), words), -1, np.int32)).view(np.uint32)
        for row, token in zip(rows, tokens, strict=False):
            word, bit = divmod(token, _WORD_BITS)
            # A grammar keeps its veto. Whoever forced the token then sees another.
            if row[word] >> bit & 1:
                row[:], row[word] = 0, 1 << bit
    output = GrammarOutput(list(masks), np.concatenate(list(masks.values())))
    output.num_acceptable_drafts = [sum(each >= 0 for each in drafts.get(id, ())) for id in masks]
    return output
