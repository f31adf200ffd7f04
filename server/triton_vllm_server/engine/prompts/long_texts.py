"""Tokenizes of a long text only what will be kept, or else all of it in pieces. Needs no vLLM.

A tokenizer takes a second and 200 MiB for each MiB that it is given, and cannot be interrupted.
Texts are parted at *seams*: ends of words, where what follows leaves the tokens before unchanged.
"""

import itertools
import re
from collections.abc import Callable
from typing import Any, Final

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_server.engine.offload.work import stop_if_unwanted

Encode = Callable[[str], list[int]]
"""Adds no special tokens."""

MAX_TOKENIZED: Final = 1 << 22
"""Tokens of a text that is only to be tokenized."""
LONGEST_RUN: Final = 1 << 19
"""Characters without a seam."""
PIECE: Final = 1 << 15

_END_OF_A_WORD: Final = re.compile(r"\w(?=\W)")
_SURROUNDINGS: Final = 256  # characters
_TRIES: Final = 32
_MOST_CHARACTERS_A_TOKEN: Final = 64
_SPARE_TOKENS: Final = 64  # between the cut and those that are kept


def cut(encode: Encode, text: str, tokens: int, *, keep_end: bool) -> str:
    """A part of the text whose first or last `tokens` are those of the whole."""
    size = 4 * (tokens + _SPARE_TOKENS)
    while 2 * size < len(text):
        stop_if_unwanted()
        if size > max(2 * LONGEST_RUN, _MOST_CHARACTERS_A_TOKEN * tokens):
            raise InvalidArgumentError(
                f"the text has {size // 2} characters in a row that come to under {tokens} tokens"
            )
        start = len(text) - 2 * size if keep_end else size
        seam = _seam(encode, text, start, start + size)
        if seam or size >= LONGEST_RUN:
            part = text[seam or start :] if keep_end else text[: seam or start]
            if len(encode(part)) >= tokens + _SPARE_TOKENS:
                return part
        size *= 2
    return text


def encode_in_pieces(encode: Encode, text: str) -> list[int]:
    tokens: list[int] = []
    start = 0
    while start < len(text):
        stop_if_unwanted()
        end = _end_of_piece(encode, text, start)
        # A tokenizer may treat the start of its input apart, so a piece follows its surroundings.
        before = _before(text, start)
        tokens += encode(before + text[start:end])[len(encode(before)) :]
        if len(tokens) > MAX_TOKENIZED:
            raise InvalidArgumentError(
                f"the text has over {MAX_TOKENIZED} tokens; send it in parts"
            )
        start = end
    return tokens


def with_special_tokens(tokenizer: Any, tokens: list[int]) -> list[int]:
    """Those that the tokenizer puts around any text."""
    (bare, whole) = (tokenizer.encode("a", add_special_tokens=each) for each in (False, True))
    at = next(at for at in range(len(whole)) if whole[at : at + len(bare)] == bare)
    tokens[:0] = whole[:at]
    tokens += whole[at + len(bare) :]
    return tokens


def _end_of_piece(encode: Encode, text: str, start: int) -> int:
    for earliest in range(start + PIECE, start + LONGEST_RUN + 2 * PIECE, PIECE):
        if earliest >= len(text):
            return len(text)
        if seam := _seam(encode, text, earliest, earliest + PIECE):
            return seam
    raise InvalidArgumentError(
        f"the text has over {LONGEST_RUN} characters in a row without the end of a word"
    )


def _seam(encode: Encode, text: str, start: int, stop: int) -> int | None:
    for word in itertools.islice(_END_OF_A_WORD.finditer(text, start, stop), _TRIES):
        at = word.end()
        before = _before(text, at)
        tokens = encode(before)
        if encode(before + text[at : at + _SURROUNDINGS])[: len(tokens)] == tokens:
            return at
    return None


def _before(text: str, at: int) -> str:
    return text[max(at - _SURROUNDINGS, 0) : at]
