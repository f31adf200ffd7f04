"""How many tokens a request may come to, estimated from its body before any model has seen it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final, NamedTuple

from triton_vllm_protocol.tasks import COMPLETIONS

USUAL_ANSWER: Final = 4096
"""The tokens that are held for an answer whose request sets no length."""

_BYTES_A_TOKEN: Final = 4
_BASE64: Final = re.compile(rb'[",][A-Za-z0-9+/=]{1024,}')  # its size says nothing of its cost
_LENGTHS: Final = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens")
_WIDTHS: Final = ("n", "best_of", "beam_width", "num_beams")
_SHORT_BY_DEFAULT: Final = {COMPLETIONS: 16, "/generate": 16}


class Demand(NamedTuple):
    needed: int = 0  # what it asks for outright, and so must be left in the allowance
    held: int = 0  # what is set aside until it ends


def of_input(body: bytes) -> Demand:
    text_bytes = len(body) - sum(run.end() - run.start() for run in _BASE64.finditer(body))
    return Demand(tokens := text_bytes // _BYTES_A_TOKEN, tokens)


def of_generation(
    path: str, body: bytes, fields: Mapping[str, Any], context: int, default: int | None
) -> Demand:
    """`context` is 0 where the model does not tell it. A mistyped field is refused later."""
    prompt, context = fields.get("prompt"), context or 1 << 31
    is_many = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = len(fields["prompt"]) if is_many else 1
    sequences = prompts * (_largest(fields, _WIDTHS) or 1)
    read = min(of_input(body).needed, prompts * context)
    if fields.keys().isdisjoint(_LENGTHS):
        default = default or _SHORT_BY_DEFAULT.get(path)
    if (length := _largest(fields, _LENGTHS)) is None and (length := default) is None:
        return Demand(read + sequences, read + sequences * min(USUAL_ANSWER, context))
    return Demand(tokens := read + sequences * min(length, context), tokens)


def _largest(fields: Mapping[str, Any], names: tuple[str, ...]) -> int | None:
    numbers = []
    for name in fields.keys() & names:
        with suppress(TypeError, ValueError):
            numbers.append(max(int(fields[name]), 0))
    return max(numbers, default=None)
