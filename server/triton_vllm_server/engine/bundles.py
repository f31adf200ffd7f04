"""Short inputs to pool, joined into one request of the core.

vLLM's bookkeeping for a request costs half as much as a small encoder's work on a short text.
Only our own step on a CPU can take them apart again. This module needs no vLLM.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, NamedTuple

LENGTHS: Final = "triton_vllm_lengths"
"""A key of `PoolingParams.extra_kwargs`. The output then has a row for each input."""


class Input(NamedTuple):
    prompt: dict[str, Any]
    params: Any
    on_output: Callable[[Any, int], None]  # with its count of tokens

    @property
    def token_ids(self) -> list[int]:
        token_ids: list[int] = self.prompt["prompt_token_ids"]
        return token_ids


def bundles(inputs: Iterable[Input], most_tokens: int) -> Iterator[list[Input]]:
    """In order. An empty or overlong input stays alone, so that it is refused as usual."""
    bundle, tokens = list[Input](), 0
    for each in inputs:
        length = len(each.token_ids) or most_tokens + 1
        if bundle and (tokens + length > most_tokens or each.params is not bundle[0].params):
            yield bundle
            bundle, tokens = [], 0
        bundle.append(each)
        tokens += length
    if bundle:
        yield bundle


def joined(bundle: list[Input]) -> tuple[dict[str, Any], Any]:
    """Its prompt and its parameters."""
    prompt, params, _ = bundle[0]
    if len(bundle) > 1:
        prompt = prompt | {"prompt_token_ids": [id for each in bundle for id in each.token_ids]}
        params = params.clone()
        params.extra_kwargs = {LENGTHS: [len(each.token_ids) for each in bundle]}
    return prompt, params
