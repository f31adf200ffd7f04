"""Gives running requests their drafts: from their own text, their grammar or a hand-over."""

import itertools
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Final

import numpy as np
import torch
from vllm.v1.outputs import DraftTokenIds

from triton_vllm_server.engine.scheduling.drafts import (
    MOST_DRAFT_ROWS,
    MOST_DRAFTS,
    Chance,
    Draft,
    Repetitions,
    floor_of_worth,
    paying,
)
from triton_vllm_server.engine.scheduling.masks import forced_tokens

SPECULATION: Final = "triton_vllm_speculation"
"""A key of vLLM's `additional_config`."""
FOR_VLLMS_RUNNER: Final = {
    "method": "custom_class",
    "model": f"{__name__}.NoProposals",
    "num_speculative_tokens": MOST_DRAFTS,
}
"""The `speculative_config` with which it checks drafts. Our own step needs none."""

_MOST_REQUESTS: Final = 128  # above it, vLLM fills the grammars' masks without regard to drafts
_CAN_ROLL_BACK: Final = ("xgrammar", "guidance")
_MOST_SPELLINGS: Final = 24  # of one forced text, as tokens that begin it
_GRAMMAR_SECONDS: Final = 0.002  # for one request's drafts
_SPELLED_LONGEST: Final = 0.8


class NoProposals:
    def __init__(self, config: Any) -> None:
        pass

    def load_model(self, *_: Any) -> None:
        pass

    def propose(self, sampled: list[Any], *_: Any, **__: Any) -> list[list[int]]:
        return [[] for _ in sampled]


class _Drafter:
    """Of one request."""

    def __init__(self, request: Any, spelling: "_Spelling") -> None:
        self._request, self._spelling = request, spelling
        self._repetitions = Repetitions(request.all_token_ids[:])
        self._spelled_longest = Chance(_SPELLED_LONGEST)
        self._guesses: list[tuple[int, bool]] = []  # the last, and whether its grammar made each

    def drafts(self, floor: float) -> list[Draft]:
        request = self._request
        self._repetitions.extend(news := request.all_token_ids[len(self._repetitions) :])
        for (guess, is_spelled), token in zip(self._guesses, news, strict=False):
            if is_spelled:
                self._spelled_longest.learn(guess == token)
            if guess != token:
                break
        self._guesses = []
        drafts: Iterator[Draft] = self._repetitions.drafts(floor)
        if forced := forced_tokens(request, request.num_output_tokens, MOST_DRAFTS):
            drafts = ((token, 1.0) for token in forced)
        if structure := request.structured_output_request:
            if request.sampling_params.structured_outputs._backend not in _CAN_ROLL_BACK:
                return []
            if structure.reasoning_ended is not False and not forced:
                return self._within(structure.grammar, drafts, floor)
        return list(drafts)

    def _within(self, grammar: Any, copied: Iterator[Draft], floor: float) -> list[Draft]:
        drafts, worth, before = list[Draft](), 1.0, 1.0
        deadline = time.perf_counter() + _GRAMMAR_SECONDS
        while len(drafts) < MOST_DRAFTS and not grammar.is_terminated():
            token, own = next(copied, (-1, 0.0))
            chance, before = own / before, own or 1.0
            spelled = self._spelling.of_forced_text(grammar)
            if is_spelled := spelled is not None:
                chance = max(chance * (spelled == token), self._spelled_longest.value)
                copied, token = copied if spelled == token else iter(()), spelled or 0
            elif token < 0 or not self._spelling.allows(token):
                break
            self._guesses.append((token, is_spelled))
            if (worth := worth * chance) <= floor or time.perf_counter() > deadline:
                break
            if not grammar.accept_tokens(self._request.request_id, [token]):
                break
            drafts.append((token, worth))
        if drafts:
            grammar.rollback(len(drafts))
        return drafts


class _Spelling:
    """A grammar that leaves no choice of text still allows each token that begins it."""

    def __init__(self, scheduler: Any) -> None:
        grammars, config = scheduler.structured_output_manager, scheduler.vllm_config
        # Some grammars have a bit for each of the tokenizer's tokens, which may be more.
        self._tokenizer, words = grammars.tokenizer, grammars._grammar_bitmask.shape[1]
        self._mask = torch.zeros((1, words), dtype=torch.int32)
        self._words = self._mask.numpy()[0]
        if not config.speculative_config:  # so vLLM would leave no rows for drafts
            rows = config.scheduler_config.max_num_seqs + MOST_DRAFT_ROWS
            grammars._grammar_bitmask = self._mask.new_full((rows, words), -1)

    def of_forced_text(self, grammar: Any) -> int | None:
        """The longest such token, which is how tokenizers mostly spell."""
        grammar.fill_bitmask(self._mask, 0)
        if np.count_nonzero(self._words) > _MOST_SPELLINGS:
            return None
        places = np.flatnonzero(self._words)
        bits = np.flatnonzero(np.unpackbits(self._words[places].view(np.uint8), bitorder="little"))
        if not 0 < len(bits) <= _MOST_SPELLINGS:
            return None
        tokens: list[int] = (32 * places[bits // 32] + bits % 32).tolist()
        names = [name or "" for name in self._tokenizer.convert_ids_to_tokens(tokens)]
        longest = max(names, key=lambda name: -name.startswith("<0x") or len(name))
        is_forced = all(longest.startswith(name) or name.startswith("<0x") for name in names)
        return tokens[names.index(longest)] if is_forced else None

    def allows(self, token: int) -> bool:
        return token < 32 * len(self._words) and bool(self._words[token // 32] >> token % 32 & 1)


class Speculation:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._drafters: dict[Any, _Drafter] = {}
        self._vocabulary = scheduler.vllm_config.model_config.get_vocab_size()

    @cached_property
    def _spelling(self) -> _Spelling:
        """Only once a request has had a token by its grammar."""
        return _Spelling(self._scheduler)

    def draft(self, overhead: float) -> None:
        """Before a step is scheduled."""
        scheduler, old, self._drafters = self._scheduler, self._drafters, {}
        if sum(scheduler.get_request_counts()) > _MOST_REQUESTS:
            return
        due = sum(each.num_tokens - each.num_computed_tokens for each in scheduler.running)
        floor, offers = floor_of_worth(due, overhead), {}
        for request in scheduler.running:
            if request.num_output_tokens and not request.is_prefill_chunk:
                request.spec_token_ids = []
                drafter = self._drafters[request] = old.get(request) or _Drafter(
                    request, request.structured_output_request and self._spelling
                )
                if drafts := drafter.drafts(floor):
                    left = request.max_tokens - request.num_output_tokens - 1
                    # A picture's tokens may lie beyond the vocabulary.
                    known = itertools.takewhile(lambda each: each[0] < self._vocabulary, drafts)
                    offers[request.request_id] = list(known)[:left]
        room = min(scheduler.max_num_scheduled_tokens - due, MOST_DRAFT_ROWS)
        if offers and (chosen := paying(offers, due, overhead, room)):
            scheduler.update_draft_token_ids(DraftTokenIds(list(chosen), list(chosen.values())))
