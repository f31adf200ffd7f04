"""The rarer sampling fields, which change a row's logits before the sampler sees them."""

import copy
from typing import Any, Final

import numpy as np

from triton_vllm_server.engine.cpu.step.requests import Request

_FORCED: Final = 1e9


def apply_grammar(logits: Any, bitmask: Any) -> None:
    is_banned = np.unpackbits(~bitmask.view(np.uint8), count=len(logits), bitorder="little")
    np.putmask(logits, is_banned.view(bool), -np.inf)


def has_constraints(params: Any) -> bool:
    return bool(
        params.allowed_token_ids
        or params.bad_words_token_ids
        or params.min_tokens
        or params.logit_bias
        or params.thinking_token_budget is not None
    )


class Constraints:
    def __init__(self, request: Request, reasoning: Any) -> None:
        self._params = params = request.sampling
        self._budget = params.thinking_token_budget
        self._thinking_since: int | None = None
        self._looked_at = 0
        has_budget = reasoning and self._budget is not None and self._budget >= 0
        self._start: Any = has_budget and reasoning.reasoning_start_token_ids
        self._end: Any = has_budget and reasoning.reasoning_end_token_ids

    def apply(self, request: Request, rows: Any) -> None:
        """Rows after the first follow drafts, which must leave no trace if they are rejected."""
        for drafts, logits in enumerate(rows):
            state = copy.copy(self) if drafts else self
            state._apply(request.tokens[: request.length + drafts], request.prompt_length, logits)

    def _apply(self, tokens: Any, prompt_length: int, logits: Any) -> None:
        """In vLLM's order."""
        params, answer = self._params, tokens[prompt_length:]
        if allowed := params.allowed_token_ids:
            kept = logits[allowed]
            logits[:] = -np.inf
            logits[allowed] = kept
        for *before, last in params.bad_words_token_ids or ():
            if _ends_with(answer, before):
                logits[last : last + 1] = -np.inf
        if len(answer) < params.min_tokens:
            stops = [each for each in params.all_stop_token_ids if each < len(logits)]
            kept, logits[stops] = logits[stops], -np.inf
            if params.structured_outputs and logits.max() == -np.inf:  # the grammar has ended
                logits[stops] = kept
        if biases := params.logit_bias:
            logits[list(biases)] += list(biases.values())
        if self._start and self._end and (token := self._end_of_thinking(tokens)) is not None:
            logits[token] = _FORCED

    def _end_of_thinking(self, tokens: Any) -> int | None:
        """The next token of the closing marker, once the budget is spent."""
        length = len(tokens)
        fresh = tokens[self._looked_at : length]
        for end in np.flatnonzero((fresh == self._start[-1]) | (fresh == self._end[-1])):
            so_far = tokens[: self._looked_at + end + 1]
            if _ends_with(so_far, self._end):
                self._thinking_since = None
            elif _ends_with(so_far, self._start):
                self._thinking_since = max(len(so_far), length - self._budget)
        self._looked_at = length
        if self._thinking_since is None:
            return None
        over = length - self._thinking_since - self._budget
        return self._end[over % len(self._end)] if over >= 0 else None


def _ends_with(tokens: Any, ending: list[int]) -> bool:
    return not ending or tokens[-len(ending) :].tolist() == ending
