"""Decodes a recording in pieces, within limits. vLLM would take any format, and half a file."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

import numpy as np

from triton_vllm_protocol.errors import FailedPreconditionError, InvalidArgumentError
from triton_vllm_protocol.values import refusal
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.offload.work import stop_if_unwanted

_FORMATS: Final = "WAV, MP3, M4A, AAC, FLAC, Ogg, WebM, MPEG or AIFF"
# FFmpeg also reads playlists, and would open the files and addresses in them.
_OPTIONS: Final = {
    "format_whitelist": "wav,mp3,mov,aac,flac,ogg,matroska,aiff,mpeg,mpegts,mpegvideo"
}
_SLOWEST_RATE: Final = 1000  # below it, a few bytes would become hours of samples
_SLACK_SECONDS: Final = 0.25  # for an encoder's padding
_UNKNOWN_SIZE: Final = 0x7FFF0000  # and above: what a WAV file that was written to a pipe says
_OGG_HEADER: Final = 27
_MP3_SIZE: Final = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
_TAGS: Final = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_BARE_STREAMS: Final = ("mp3", "aac", "flac")  # nothing in these says where the sound ends


def measure_audio(data: bytes, limits: Settings) -> float:
    """Its seconds. This decodes all of it and keeps none, so that a fault shows before any work."""
    too_long = f"the audio is too long: max_audio_seconds is {limits.max_audio_seconds}"
    with _opened(data) as container:
        seconds = 0.0
        for frame in _frames(container):
            stop_if_unwanted()
            if frame.sample_rate < _SLOWEST_RATE:
                raise refusal("the audio's rate", f"{_SLOWEST_RATE} Hz or more", frame.sample_rate)
            if (seconds := seconds + frame.samples / frame.sample_rate) > limits.max_audio_seconds:
                raise InvalidArgumentError(too_long)
        if _is_torn(data, container, seconds):
            raise InvalidArgumentError(f"the audio file is cut short, after {seconds:.1f} s")
    if not seconds:
        raise InvalidArgumentError("the audio file has no samples")
    return seconds


def decode_audio(data: bytes, rate: int) -> Iterator[Any]:
    """Mono samples in float32, a few at a time."""
    with _opened(data) as container:
        resampler, form = None, None
        for frame in _frames(container):
            stop_if_unwanted()
            # It changes where two recordings were joined.
            if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
                resampler = _av().AudioResampler("flt", frame.layout, rate)
            yield from _mixed_down(resampler, frame)
        if resampler:
            yield from _mixed_down(resampler, None)


def _av() -> Any:
    try:
        import av
    except ImportError:
        raise FailedPreconditionError("audio needs the package av beside vLLM") from None
    return av


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    av = _av()
    try:
        with av.open(io.BytesIO(data), options=_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InvalidArgumentError("the audio file has no sound track")
            yield container
    except (av.FFmpegError, ValueError):
        raise InvalidArgumentError(f"the audio file is damaged, or is not {_FORMATS}") from None


def _frames(container: Any) -> Iterator[Any]:
    """What follows the last sound is padding or a tag, whatever it holds. Before that, only the
    tags between joined MP3 files are no damage."""
    damage = None
    for packet in container.demux(audio=0):
        try:
            frames = packet.decode()
        except _av().InvalidDataError as error:
            if container.format.name not in _BARE_STREAMS:
                raise
            damage = damage if bytes(packet).lstrip(b"\0").startswith(_TAGS) else error
            continue
        if frames and damage:
            raise damage
        yield from frames


def _mixed_down(resampler: Any, frame: Any) -> Iterator[Any]:
    for each in resampler.resample(frame):
        samples = each.to_ndarray().reshape(each.samples, -1).mean(axis=1)
        yield np.nan_to_num(samples, copy=False, posinf=1, neginf=-1)


def _is_torn(data: bytes, container: Any, seconds: float) -> bool:
    """Whether it holds less than it says. FFmpeg takes such a file for a shorter recording."""
    stream = container.streams.audio[0]
    match container.format.name:
        case "wav":
            size = int.from_bytes(data[4:8], "little")
            return data.startswith(b"RIFF") and len(data) < size < _UNKNOWN_SIZE
        case "ogg":
            page = data[data.rfind(b"OggS\0") :]
            sizes = page[_OGG_HEADER:][: page[_OGG_HEADER - 1]] if page[_OGG_HEADER:] else b""
            return len(page) < _OGG_HEADER + len(sizes) + sum(sizes)
        case "aac" | "mpeg" | "mpegts":
            return False  # these state no length
        case "mp3":  # FFmpeg reckons its duration from its size, padding and all
            tag = 10 + sum(byte << 7 * (3 - at) for at, byte in enumerate(data[6:10]))
            sound = memoryview(data)[tag if data.startswith(b"ID3") else 0 :]
            stated = _MP3_SIZE.search(sound[:64])
            return stated is not None and len(sound) < int.from_bytes(stated[1])
    if stream.duration:
        return bool(seconds + _SLACK_SECONDS < stream.duration * stream.time_base)
    # The whole file's duration may be that of its pictures, and counts from 0.
    end = seconds + _SLACK_SECONDS + (container.start_time or 0) / 1e6
    return len(container.streams) == 1 and bool(end < (container.duration or 0) / 1e6)
