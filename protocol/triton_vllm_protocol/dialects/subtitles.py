"""Timed segments as SubRip or WebVTT."""

import html
from collections.abc import Iterable

from triton_vllm_protocol.events import TimedSegment


def as_srt(segments: Iterable[TimedSegment]) -> str:
    return "".join(
        f"{number}\n{_span(segment, ',')}\n{_line(segment)}\n\n"
        for number, segment in enumerate(segments, start=1)
    )


def as_vtt(segments: Iterable[TimedSegment]) -> str:
    cues = (f"{_span(each, '.')}\n{html.escape(_line(each), quote=False)}\n\n" for each in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: TimedSegment) -> str:
    return " ".join(segment.text.split())  # a blank line would end the cue


def _span(segment: TimedSegment, point: str) -> str:
    return f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}"


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
