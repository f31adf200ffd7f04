"""Decodes a recording, within limits. vLLM's decoder takes any format, and half a file."""

import io
from collections.abc import Iterator
from typing import Any, Final

import numpy as np

from triton_vllm_protocol.errors import FailedPreconditionError, InvalidArgumentError
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.offload.work import stop_if_unwanted

_FORMATS: Final = "WAV, MP3, M4A, AAC, FLAC, Ogg, WebM or AIFF"
# FFmpeg also reads playlists, and would open the files and addresses in them.
_OPTIONS: Final = {"format_whitelist": "wav,mp3,mov,aac,flac,ogg,matroska,aiff"}
_SLACK_SECONDS: Final = 0.25  # for an encoder's padding
_UNKNOWN_SIZE: Final = 0x7FFF0000  # and above: what a WAV file that was written to a pipe says
_OGG_HEADER: Final = 27
_TAGS: Final = (b"ID3", b"TAG", b"APETAGEX")


def decode_audio(data: bytes, rate: int, limits: Settings) -> Any:
    """Mono samples in float32."""
    try:
        import av
    except ImportError:
        raise FailedPreconditionError("audio needs the package av beside vLLM") from None
    try:
        with av.open(io.BytesIO(data), options=_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InvalidArgumentError("the audio file has no sound track")
            pieces, length = [], 0
            for piece in _samples(av, container, rate):
                stop_if_unwanted()
                pieces.append(piece)
                if (length := length + len(piece)) > limits.max_audio_seconds * rate:
                    raise InvalidArgumentError(
                        f"the audio is too long: max_audio_seconds is {limits.max_audio_seconds}"
                    )
            is_torn = _is_torn(data, container, length / rate)
    except (av.FFmpegError, ValueError):
        raise InvalidArgumentError(f"the audio file is damaged, or is not {_FORMATS}") from None
    if is_torn:
        raise InvalidArgumentError(f"the audio file is cut short, after {length / rate:.1f} s")
    if not length:
        raise InvalidArgumentError("the audio file has no samples")
    return np.nan_to_num(np.concatenate(pieces), copy=False, posinf=1, neginf=-1)


def _samples(av: Any, container: Any, rate: int) -> Iterator[Any]:
    resampler, form = None, None
    for frame in _frames(av, container):
        # It changes where two recordings were joined.
        if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
            resampler = av.AudioResampler("flt", frame.layout, rate)
        yield from _mixed_down(resampler, frame)
    if resampler:
        yield from _mixed_down(resampler, None)


def _frames(av: Any, container: Any) -> Iterator[Any]:
    for packet in container.demux(audio=0):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if not bytes(packet).startswith(_TAGS):  # as lie between MP3 files that were joined
                raise


def _mixed_down(resampler: Any, frame: Any) -> Iterator[Any]:
    for each in resampler.resample(frame):
        yield each.to_ndarray().reshape(each.samples, -1).mean(axis=1)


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
        case "aac" | "mp3" if not stream.start_time:
            return False  # without an encoder's header, its duration is FFmpeg's guess
    if stream.duration:
        return bool(seconds + _SLACK_SECONDS < stream.duration * stream.time_base)
    # The whole file's duration may be that of its pictures, and counts from 0.
    end = seconds + _SLACK_SECONDS + (container.start_time or 0) / 1e6
    return len(container.streams) == 1 and bool(end < (container.duration or 0) / 1e6)
