"""How many tokens a request may come to, estimated from its body before any model has seen it."""

import re
from typing import Final, NamedTuple

from triton_vllm_protocol.requests import Generate, Request, Transcribe

USUAL_ANSWER: Final = 4096
"""The tokens that are held for an answer whose request sets no length."""

_BYTES_A_TOKEN: Final = 4
_BASE64: Final = re.compile(rb'[",][A-Za-z0-9+/=]{1024,}')  # its size says nothing of its cost


class Demand(NamedTuple):
    needed: int = 0  # what it asks for outright, and so must be left in the allowance
    held: int = 0  # what is set aside until it ends


def of_input(body: bytes) -> Demand:
    text_bytes = len(body) - sum(run.end() - run.start() for run in _BASE64.finditer(body))
    return Demand(tokens := text_bytes // _BYTES_A_TOKEN, tokens)


def of_request(request: Request, body: bytes, context: int) -> Demand:
    """`context` is 0 where the model does not tell it."""
    if isinstance(request, Transcribe):  # a recording's size says nothing of its words
        return Demand(1, context)
    if not isinstance(request, Generate):
        return of_input(body) if request.task else Demand()
    context, sequences = context or 1 << 31, request.sequences
    read = min(of_input(body).needed, len(request.prompts) * context)
    if (length := request.sampling.get("max_tokens") or request.default_max_tokens) is None:
        return Demand(read + sequences, read + sequences * min(USUAL_ANSWER, context))
    return Demand(tokens := read + sequences * min(length, context), tokens)
