"""vLLM's scheduler with our additions. It runs in the engine's core process.

A request may bring tokens that its answer must begin with. They are forced through the grammar's
bitmask, which every model runner on every device applies, unlike a custom logits processor.
"""

from typing import Any, Final

import numpy as np
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.output import GrammarOutput

FORCED_TOKENS: Final = "triton_vllm_forced_tokens"
"""A key of `SamplingParams.extra_args`, which callers cannot set."""

_WORD_BITS: Final = 32


class Scheduler(scheduler.Scheduler):  # type: ignore[misc]
    def get_grammar_bitmask(self, scheduler_output: Any) -> Any:
        grammars = super().get_grammar_bitmask(scheduler_output)
        forced = {
            request_id: token
            for request_id in scheduler_output.num_scheduled_tokens
            if (token := _forced_token(self.requests.get(request_id))) is not None
        }
        if not forced:
            return grammars
        rows = {}
        words = -(-self.vllm_config.model_config.get_vocab_size() // _WORD_BITS)
        if grammars is not None:
            ids, bitmask = grammars.structured_output_request_ids, grammars.grammar_bitmask
            rows, words = dict(zip(ids, bitmask, strict=True)), bitmask.shape[1]
        for request_id, token in forced.items():
            row = _mask_of(token, words)
            # A grammar keeps its veto. Whoever forced the token then sees another.
            if request_id not in rows or (rows[request_id] & row).any():
                rows[request_id] = row
        return GrammarOutput(list(rows), np.stack(list(rows.values())))


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):  # type: ignore[misc]
    pass


def install_scheduler(config: Any) -> None:
    """Call once the config has settled whether scheduling is asynchronous."""
    settings = config.scheduler_config
    if settings.scheduler_cls is None:
        settings.scheduler_cls = _name_for(settings)


def can_force_tokens(config: Any) -> bool:
    """Not where a step samples several tokens of a request, as with drafts."""
    return (
        config.scheduler_config.scheduler_cls == _name_for(config.scheduler_config)
        and config.speculative_config is None
        and not getattr(config.model_config, "is_diffusion", False)
    )


def _name_for(settings: Any) -> str:
    return f"{__name__}.{(AsyncScheduler if settings.async_scheduling else Scheduler).__name__}"


def _forced_token(request: Any) -> int | None:
    params = request and request.sampling_params
    if not (params and params.extra_args) or request.is_prefill_chunk:
        return None
    tokens = params.extra_args.get(FORCED_TOKENS, ())
    # This count includes the step being scheduled, and steps whose tokens are still in flight.
    position = request.num_computed_tokens - request.num_prompt_tokens
    return tokens[position] if 0 <= position < len(tokens) else None


def _mask_of(token: int, words: int) -> Any:
    row = np.zeros(words, np.uint32)
    row[token // _WORD_BITS] = 1 << token % _WORD_BITS
    return row.view(np.int32)
