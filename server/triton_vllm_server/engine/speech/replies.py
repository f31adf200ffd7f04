"""The audio routes in OpenAI's forms. The body is JSON with the form's fields."""

import math
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any, Final

import msgspec

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.events import HttpBody, HttpHead
from triton_vllm_protocol.requests import Http
from triton_vllm_protocol.sampling import FIELDS, MODEL_DEFAULTS
from triton_vllm_protocol.tasks import TRANSCRIPTIONS
from triton_vllm_protocol.values import (
    Reader,
    boolean,
    list_of,
    one_of,
    parse_json,
    read_fields,
    string,
)
from triton_vllm_server.engine.interface import Job
from triton_vllm_server.engine.speech.subtitles import as_srt, as_vtt
from triton_vllm_server.engine.speech.transcriber import Transcriber, Transcription

_SUBTITLES: Final = {"srt": as_srt, "vtt": as_vtt}
_SAMPLING: Final = ("seed", *MODEL_DEFAULTS)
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


async def answer_recording(transcriber: Transcriber, job: Job, request: Http, lora: Any) -> None:
    asked, form = _read_request(job, request, lora)
    async with aclosing(transcriber.transcribe(asked)) as pieces:
        if asked.streams:
            return await _stream(asked, request.reply_model, _tidied(pieces))
        text = "".join([piece async for piece in _tidied(pieces)])
    segments = msgspec.to_builtins(asked.segments)
    if form in ("json", "verbose_json"):
        reply = {"text": text, "language": asked.language, "duration": asked.seconds}
        reply |= {"task": asked.task, "segments": segments} if asked.is_timed else {}
        content_type, body = "application/json", msgspec.json.encode(reply | _usage(asked))
    else:
        content_type = "text/plain; charset=utf-8"
        body = (text if form == "text" else _SUBTITLES[form](segments)).encode()
    job.emit(HttpHead(job.id, 200, content_type))
    return _send(job, body)


def _read_request(job: Job, request: Http, lora: Any) -> tuple[Transcription, str]:
    """What is asked, and the form of the reply."""
    given = read_fields("the form", parse_json("the form", request.body), _FIELDS)
    fields = {name: value for name, value in given.items() if value != ""}
    form, streams = fields.get("response_format", "json"), fields.get("stream", False)
    if (is_timed := form not in ("json", "text")) and streams:
        raise InvalidArgumentError(f"stream needs the response_format json or text, not {form}")
    sampling = {name: fields[name] for name in fields.keys() & _SAMPLING}
    if "max_completion_tokens" in fields:
        sampling["max_tokens"] = fields["max_completion_tokens"]
    asked = Transcription(
        job,
        request.file,
        lora,
        "transcribe" if request.path == TRANSCRIPTIONS else "translate",
        sampling,
        is_timed,
        streams,
        language=fields.get("language"),
        to_language=fields.get("to_language"),
        prompt=fields.get("prompt", ""),
        hotwords=fields.get("hotwords"),
    )
    return asked, form


async def _tidied(pieces: AsyncIterator[str]) -> AsyncIterator[str]:
    """With one blank between words, and none at either end."""
    has_begun = owes_blank = False
    async for piece in pieces:
        if words := " ".join(piece.split()):
            yield " " * (has_begun and (owes_blank or piece[0].isspace())) + words
            has_begun = True
        owes_blank = piece[-1].isspace() if piece else owes_blank


async def _stream(asked: Transcription, model: str, deltas: AsyncIterator[str]) -> None:
    """Each event has OpenAI's fields and vLLM's, so that a client of either can read it."""
    job, said = asked.job, list[str]()
    chunk = {
        "id": f"{asked.task}-{job.label[:256] or secrets.token_hex(8)}",
        "object": "transcription.chunk" if asked.task == "transcribe" else "translation.chunk",
        "created": int(time.time()),
        "model": model,
    }

    def send(kind: str, content: str, ending: dict[str, str], **fields: Any) -> None:
        if not said:
            job.emit(HttpHead(job.id, 200, "text/event-stream; charset=utf-8"))
        fields |= {
            "type": f"transcript.text.{kind}",
            "choices": [{"delta": {"content": content}, **ending}],
        }
        _send(job, b"data: %b\n\n" % msgspec.json.encode(chunk | fields))

    async for delta in deltas:
        send("delta", delta, {}, delta=delta)
        said.append(delta)
    send("done", "", {"finish_reason": "stop"}, text="".join(said), **_usage(asked))
    _send(job, b"data: [DONE]\n\n")


def _usage(asked: Transcription) -> dict[str, Any]:
    return {"usage": {"type": "duration", "seconds": math.ceil(asked.seconds)}}


def _send(job: Job, data: bytes) -> None:
    job.emit(HttpBody(job.id, data, b"", job.usage.prompt_tokens, job.usage.output_tokens))
