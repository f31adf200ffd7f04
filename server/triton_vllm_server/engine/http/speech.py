"""The audio routes. vLLM's handlers transcribe, and this gives their replies OpenAI's forms.

The body is JSON with the form's fields, and the recording comes beside it.
"""

import io
import math
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from contextvars import ContextVar
from functools import partial
from typing import Any, Final

import msgspec
from fastapi import APIRouter, Request, UploadFile
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from vllm.entrypoints.serve.utils.api_utils import with_cancellation
from vllm.entrypoints.speech_to_text.transcription.protocol import TranscriptionRequest
from vllm.entrypoints.speech_to_text.translation.protocol import TranslationRequest
from vllm.multimodal.audio import split_audio

from triton_vllm_protocol.errors import InvalidArgumentError, TritonVLLMError
from triton_vllm_protocol.sampling import FIELDS
from triton_vllm_protocol.tasks import TRANSCRIPTIONS, TRANSLATIONS
from triton_vllm_protocol.values import Reader, boolean, list_of, one_of, read_fields, string
from triton_vllm_server.config.settings import Settings
from triton_vllm_server.engine.http.call import CURRENT_CALL
from triton_vllm_server.engine.offload.work import in_thread
from triton_vllm_server.engine.speech.audio import decode_audio
from triton_vllm_server.engine.speech.backlog import Backlog
from triton_vllm_server.engine.speech.subtitles import as_srt, as_vtt
from triton_vllm_server.engine.speech.whisper_prompt import place_prompts

_SUBTITLES: Final = {"srt": as_srt, "vtt": as_vtt}
_SAMPLING: Final = (
    *("temperature", "seed", "top_p", "top_k", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_FIELDS: Final[dict[str, Reader[Any]]] = {
    **{name: FIELDS[name] for name in _SAMPLING},
    "max_completion_tokens": FIELDS["max_tokens"],
    "model": string(0, 1024),
    "language": string(0, 32),
    "to_language": string(0, 32),
    "prompt": string(0, 1 << 16),
    "hotwords": string(0, 1 << 16),
    "response_format": one_of("json", "text", "verbose_json", *_SUBTITLES),
    "timestamp_granularities": list_of(one_of("segment"), 2),
    "chunking_strategy": one_of("auto"),
    "stream": boolean,
}
_DONE: Final = "data: [DONE]\n\n"

_samples: Final = ContextVar[Any]("samples")
router: Final = APIRouter()


class Speech:
    def __init__(self, state: Any, limits: Settings) -> None:
        self._limits = limits
        self._backlog = Backlog()
        self._config = state.openai_serving_transcription.asr_config
        transcriber, translator = (
            state.openai_serving_transcription,
            state.openai_serving_translation,
        )
        self._ways = {
            TRANSCRIPTIONS: (TranscriptionRequest, transcriber.create_transcription),
            TRANSLATIONS: (TranslationRequest, translator.create_translation),
        }
        for handler in (transcriber, translator):
            handler._decode_and_chunk_speech_async = self._windows
            place_prompts(handler)

    async def answer(self, raw_request: Request) -> Any:
        call = CURRENT_CALL.get()
        form, create = self._ways[call.request.path]
        request, wanted = _read_request(form, await raw_request.json())
        rate = int(self._config.sample_rate)
        decode = partial(in_thread, decode_audio, call.request.file, rate, self._limits)
        async with AsyncExitStack() as held:
            samples = await held.enter_async_context(self._backlog.holding(call.job.caller, decode))
            _samples.set(samples)
            seconds = len(samples) / rate
            reply = await create(b"", request, raw_request)
            if isinstance(reply, AsyncGenerator):
                events = _events(reply, seconds, held.pop_all())
                return StreamingResponse(events, media_type="text/event-stream")
        if error := getattr(reply, "error", None):
            return JSONResponse(reply.model_dump(), error.code)
        known = {"language": request.language, "duration": seconds, "usage": _usage(seconds)}
        return _whole(reply.model_dump() | known, wanted)

    async def _windows(self, _: bytes) -> tuple[list[Any], float]:
        samples, config = _samples.get(), self._config
        seconds = len(samples) / config.sample_rate
        if not config.allow_audio_chunking or seconds <= (config.max_audio_clip_s or math.inf):
            return [samples], seconds
        cuts = (config.max_audio_clip_s, config.overlap_chunk_second)
        quiet = config.min_energy_split_window_size
        return await in_thread(split_audio, samples, int(config.sample_rate), *cuts, quiet), seconds


async def _answer(raw_request: Request) -> Any:
    try:
        return await raw_request.app.state.speech.answer(raw_request)
    except TritonVLLMError as error:
        return CURRENT_CALL.get().break_off(error)


for _path in (TRANSCRIPTIONS, TRANSLATIONS):
    router.add_api_route(_path, with_cancellation(_answer), methods=["POST"])


def _read_request(form: Any, body: dict[str, Any]) -> tuple[Any, str]:
    """vLLM's request, and the format that the caller wants."""
    fields = {
        name: each for name, each in read_fields("the form", body, _FIELDS).items() if each != ""
    }
    wanted = fields.get("response_format", "json")
    is_timed = wanted not in ("json", "text")
    if is_timed and fields.get("stream"):
        raise InvalidArgumentError(f"stream needs the response_format json or text, not {wanted}")
    fields["response_format"] = "verbose_json" if is_timed else "json"
    fields = {name: each for name, each in fields.items() if name in form.model_fields}
    fields.pop("timestamp_granularities", None)
    return form(file=UploadFile(io.BytesIO()), **fields), wanted


def _usage(seconds: float) -> dict[str, Any]:
    return {"type": "duration", "seconds": math.ceil(seconds)}


def _whole(reply: dict[str, Any], wanted: str) -> Any:
    reply["text"] = " ".join(reply["text"].split())  # each window's text starts with a blank
    for number, segment in enumerate(reply.get("segments") or ()):
        segment["id"] = number  # vLLM counts each window's from 0
        segment["end"] = max(min(segment["end"], reply["duration"]), segment["start"])
    if wanted in _SUBTITLES:
        return PlainTextResponse(_SUBTITLES[wanted](reply["segments"]))
    return PlainTextResponse(reply["text"]) if wanted == "text" else JSONResponse(reply)


async def _events(
    chunks: AsyncGenerator[str, None], seconds: float, held: AsyncExitStack
) -> AsyncGenerator[bytes, None]:
    """Each event has OpenAI's fields and vLLM's, so that a client of either can read it."""
    text, blank, last = "", "", {}
    async with held, aclosing(chunks):
        async for line in chunks:
            if line == _DONE:
                break
            last = msgspec.json.decode(line.removeprefix("data: "))
            if "error" in last:
                yield line.encode()
                return
            for choice in last["choices"]:
                piece = blank + choice["delta"]["content"]
                delta, blank = _tidied(piece, is_first=not text)
                text += delta
                choice["delta"]["content"] = delta
                if delta:
                    yield _event(last | {"type": "transcript.text.delta", "delta": delta})
    ending = {"choices": [{"delta": {"content": ""}, "finish_reason": "stop"}]}
    yield _event(
        last | ending | {"type": "transcript.text.done", "text": text, "usage": _usage(seconds)}
    )
    yield _DONE.encode()


def _tidied(piece: str, *, is_first: bool) -> tuple[str, str]:
    """Its words as a whole reply has them, and the blank that the next word is owed."""
    words = " ".join(piece.split())
    gap = " " if words and piece[0].isspace() and not is_first else ""
    return gap + words, " " if piece[-1:].isspace() else ""


def _event(fields: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(fields)
