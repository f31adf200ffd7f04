"""Gives times to the words of a transcript, and never drops or changes one.

Asked for timestamps, Whisper often stops early or words things differently. So its timed segments
only say where the plain transcript's words lie, and the sound itself places those that they miss.
"""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import accumulate
from typing import Final, NamedTuple

from triton_vllm_server.engine.speech.windows import FRAME_SECONDS

_LEAST_LIKENESS: Final = 0.6
_LONGEST_CUE: Final = 84  # characters: two lines of subtitles
_SENTENCE_END: Final = re.compile(r"[.!?\u3002\uff01\uff1f]\W*$")


class Heard(NamedTuple):
    start: float
    end: float
    text: str


class Span(NamedTuple):
    start: float
    end: float
    words: slice


def match(words: Sequence[str], first: int, heard: Sequence[Heard]) -> Iterator[Span]:
    """The words from `first` on that each segment stands for, until one stands for none."""
    for start, end, text in heard:
        if not (wanted := _letters(text)):
            continue
        best, last = _LEAST_LIKENESS, None
        for stop, joined in enumerate(accumulate(map(_letters, words[first:])), first + 1):
            if 2 * len(joined) >= len(wanted):
                likeness = SequenceMatcher(None, joined, wanted, autojunk=False).ratio()
                best, last = (likeness, stop) if likeness >= best else (best, last)
            if 2 * len(joined) > 3 * len(wanted):
                break
        if last is None:
            return
        yield Span(start, end, slice(first, last))
        first = last


def spread(words: Sequence[str], first: int, sounding: Sequence[float]) -> Iterator[Span]:
    """The words from `first` on, by sentence, over the moments that have sound."""
    sizes = [0, *accumulate(map(len, words[first:]))]
    begun = 0
    for stop in range(1, len(sizes)):
        is_full = sizes[stop] - sizes[begun] >= _LONGEST_CUE
        if is_full or stop == len(sizes) - 1 or _SENTENCE_END.search(words[first + stop - 1]):
            low, high = (sizes[each] * len(sounding) // max(sizes[-1], 1) for each in (begun, stop))
            start = sounding[min(low, len(sounding) - 1)]
            end = sounding[high - 1] + FRAME_SECONDS if high > low else start
            yield Span(start, end, slice(first + begun, first + stop))
            begun = stop


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))
