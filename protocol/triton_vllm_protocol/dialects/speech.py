"""OpenAI's audio routes. The body has the form's fields, and the origin its file."""

import math
from typing import Any, Final

from msgspec.json import encode

from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.dialects.codec import DONE, Codec
from triton_vllm_protocol.dialects.errors import data_event
from triton_vllm_protocol.dialects.subtitles import as_srt, as_vtt
from triton_vllm_protocol.events import Delta, Transcribed
from triton_vllm_protocol.requests import Transcribe
from triton_vllm_protocol.sampling import FIELDS, MODEL_DEFAULTS
from triton_vllm_protocol.tasks import TRANSLATIONS
from triton_vllm_protocol.values import (
    Fields,
    Reader,
    boolean,
    fault_in,
    list_of,
    one_of,
    read_fields,
    string,
)

_SUBTITLES: Final = {"srt": as_srt, "vtt": as_vtt}
_SAMPLING: Final = ("seed", *MODEL_DEFAULTS)
_HINTS: Final[dict[str, Reader[Any]]] = {
    **dict.fromkeys(("language", "to_language"), string(0, 32)),
    **dict.fromkeys(("prompt", "hotwords"), string(0, 1 << 16)),
}
_FIELDS: Final[dict[str, Reader[Any]]] = {
    **{name: FIELDS[name] for name in _SAMPLING},
    **_HINTS,
    "max_completion_tokens": FIELDS["max_tokens"],
    "model": string(0, 1024),
    "response_format": one_of("json", "text", "verbose_json", *_SUBTITLES),
    "timestamp_granularities": list_of(one_of("segment"), 2),
    "chunking_strategy": one_of("auto"),
    "stream": boolean,
}


class Speech(Codec):
    task, summary, example = "transcribe", "Write down or translate a form's file", None

    def _read(self, body: Fields) -> Transcribe:
        given = read_fields("the form", body.given, _FIELDS)
        self._form, self.streams = given.get("response_format", "json"), given.get("stream", False)
        self._task = "translate" if self.origin.path == TRANSLATIONS else "transcribe"
        if (is_timed := self._form not in ("json", "text")) and self.streams:
            raise fault_in("stream", f"needs the response_format json or text, not {self._form}")
        if "json" not in self._form:
            self.whole_type = "text/plain; charset=utf-8"
        sampling = {name: given[name] for name in given.keys() & _SAMPLING}
        return Transcribe(
            sampling=sampling | {"max_tokens": given.get("max_completion_tokens")},
            audio=self.origin.file,
            translate=self._task == "translate",
            timestamps=is_timed,
            stream=self.streams,
            **{name: given[name] for name in _HINTS if given.get(name)},
        )

    def whole(self, answer: Answer) -> bytes:
        heard = answer.transcript
        if self._form in _SUBTITLES:
            return _SUBTITLES[self._form](heard.segments).encode()
        if self._form == "text":
            return heard.text.encode()
        reply = {"text": heard.text, "language": heard.language, "duration": heard.seconds}
        timed = {"task": self._task, "segments": heard.segments} if self._form != "json" else {}
        return encode(reply | timed | _usage(heard))

    def _write_delta(self, delta: Delta) -> bytes:
        return self._event("delta", {"delta": {"content": delta.text}}, delta=delta.text)

    def end(self) -> bytes:
        heard, choice = self.answer.transcript, {"delta": {"content": ""}, "finish_reason": "stop"}
        return self._event("done", choice, text=heard.text, **_usage(heard)) + DONE

    def _event(self, kind: str, choice: dict[str, Any], **fields: Any) -> bytes:
        """With OpenAI's fields and vLLM's, so that a client of either can read it."""
        chunk = "transcription.chunk" if self._task == "transcribe" else "translation.chunk"
        fields |= {"id": f"{self._task}-{self.origin.id}", "object": chunk, "choices": [choice]}
        fields |= {"created": self.created, "model": self.origin.model}
        return data_event(fields | {"type": f"transcript.text.{kind}"})


def _usage(heard: Transcribed) -> dict[str, Any]:
    return {"usage": {"type": "duration", "seconds": math.ceil(heard.seconds)}}
