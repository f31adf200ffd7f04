"""Cuts a recording into the windows that a model hears, and leaves out those with no speech.

A model that is given silence invents words, and takes them for the recording's language.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

FRAME_SECONDS: Final = 0.05
_ABOVE_BACKGROUND: Final = 2.0  # in power. A hiss or a hum is steady, and speech is not
_QUIETEST_POWER: Final = 1e-9
_LONGEST_LEAD_SECONDS: Final = 2.0
_KEPT_LEAD_SECONDS: Final = 0.5
_CUT_SECONDS: Final = 3.0  # at a window's end, in which its quietest moment is sought


@dataclass(frozen=True)
class Window:
    start: float  # seconds into the recording
    samples: Any
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def sounding(self) -> Any:
        """The start of each frame that stands out from the background, in seconds from `start`."""
        power = _power(self.samples, self.rate)
        background = max(float(np.percentile(power, 5)), _QUIETEST_POWER) if len(power) else 0
        return np.flatnonzero(power > _ABOVE_BACKGROUND * background) * FRAME_SECONDS


def speech_windows(pieces: Iterable[Any], rate: int, seconds: float) -> Iterator[Window]:
    """Holds no more than one window of up to `seconds` at a time."""
    most, pieces = int(seconds * rate), iter(pieces)
    held, position = np.zeros(0, np.float32), 0
    while len(held := _filled(held, pieces, most + 1)):
        window = Window(position / rate, held[:most], rate)
        sounding = window.sounding()
        lead = sounding[0] if len(sounding) else window.seconds
        if not len(sounding) and len(held) <= most:
            return
        if lead > _LONGEST_LEAD_SECONDS or not len(sounding):
            used = max(int((lead - _KEPT_LEAD_SECONDS) * rate), 1)
        else:
            used = len(held) if len(held) <= most else _quiet_end(held[:most], rate)
            yield Window(window.start, held[:used], rate)
        held, position = held[used:], position + used


def _filled(held: Any, pieces: Iterator[Any], size: int) -> Any:
    parts, length = [held], len(held)
    while length < size and (piece := next(pieces, None)) is not None:
        parts.append(piece)
        length += len(piece)
    return np.concatenate(parts)


def _power(samples: Any, rate: int) -> Any:
    """Of each whole frame. Differences of samples, so that rumble counts for little."""
    frame = int(FRAME_SECONDS * rate)
    steps = np.diff(samples[: len(samples) // frame * frame].reshape(-1, frame))
    return np.square(steps, dtype=np.float64).mean(axis=1)


def _quiet_end(samples: Any, rate: int) -> int:
    power = _power(samples, rate)
    first = max(len(power) - int(_CUT_SECONDS / FRAME_SECONDS), len(power) // 2)
    # Over several frames, since a stop consonant is as quiet as a pause.
    around = np.convolve(np.pad(power, 2, "edge"), np.ones(5), "valid")
    return int((first + np.argmin(around[first:]) + 0.5) * FRAME_SECONDS * rate)
