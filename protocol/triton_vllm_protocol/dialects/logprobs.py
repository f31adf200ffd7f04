"""Logprobs in OpenAI's two forms. Each position is encoded alone, so no call holds the GIL long."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.json import encode

from triton_vllm_protocol.events import Delta, Logprob, Started, TokenLogprobs


class LogprobForm(NamedTuple):
    alternatives: int | None  # at each position; None for all that the engine gave
    as_ids: bool = False  # vLLM's `return_tokens_as_token_ids`

    def of_chat(self, delta: Delta, with_bytes: bool = True) -> list[Raw]:
        def entry(token: int, found: Logprob) -> dict[str, Any]:
            fields = {"token": (text := self._text(token, found)), "logprob": found.logprob}
            return fields | {"bytes": list(text.encode())} if with_bytes else fields

        written = []
        for token, position in zip(delta.token_ids, delta.logprobs or (), strict=False):
            top = itertools.islice(position.items(), self.alternatives)
            rivals = [entry(*each) for each in top]
            written.append(Raw(encode(entry(token, position[token]) | {"top_logprobs": rivals})))
        return written

    def of_text(self, delta: Delta, prompt: Started | None, offset: int = 0) -> dict[str, Any]:
        """With the `prompt`'s before those of the delta, if it is given."""
        token_ids, first = delta.token_ids, ""
        positions: Sequence[TokenLogprobs | None] = delta.logprobs or ()
        if prompt:
            token_ids, first = prompt.token_ids + token_ids, prompt.first_token
            positions = [*(prompt.prompt_logprobs or ()), *positions]
        most = None if self.alternatives is None else self.alternatives + 1
        tokens, chosen, rivals = list[str](), list[float | None](), list[Raw | None]()
        for token, position in zip(token_ids, positions, strict=False):
            found = position[token] if position else Logprob(0, None, first)
            tokens.append(self._text(token, found))
            chosen.append(found.logprob if position else None)
            top = itertools.islice((position or {}).items(), most)
            by_text = {self._text(*each): each[1].logprob for each in top}
            rivals.append(Raw(encode(by_text)) if position else None)
        offsets = list(itertools.accumulate(map(len, tokens), initial=offset))[:-1]
        return {
            "text_offset": offsets,
            "token_logprobs": chosen,
            "tokens": tokens,
            "top_logprobs": rivals,
        }

    def _text(self, token: int, found: Logprob) -> str:
        return f"token_id:{token}" if self.as_ids else found.decoded_token or ""


def of_prompt(prompt: Started) -> list[Raw] | None:
    """vLLM's `prompt_logprobs`."""
    scores = prompt.prompt_logprobs
    return None if scores is None else [Raw(encode(position)) for position in scores]
