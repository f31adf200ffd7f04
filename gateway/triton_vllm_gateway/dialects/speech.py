"""OpenAI's audio routes. The form goes to the server as JSON, with its file beside it."""

from collections.abc import AsyncGenerator
from typing import Any, Final

import msgspec
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import Response

from triton_vllm_gateway.api import Api
from triton_vllm_gateway.dialects.openai import CHUNK_ERRORS
from triton_vllm_gateway.dialects.relay import forward
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.tasks import TRANSCRIPTIONS, TRANSLATIONS
from triton_vllm_protocol.values import boolean

_MAX_FIELDS: Final = 64


class SpeechApi(Api):
    def operations(self) -> list[Operation]:
        summaries = {
            TRANSCRIPTIONS: "Write down the speech in a form's file",
            TRANSLATIONS: "The same, in English",
        }
        return [
            Operation("POST", path, self._transcribe, summary, errors=CHUNK_ERRORS)
            for path, summary in summaries.items()
        ]

    async def _transcribe(self, request: ApiRequest) -> Response:
        fields, audio = await _read_form(request)
        streams = boolean("stream", fields.get("stream", False))
        target = await self.admit(request, fields.get("model"), "transcribe")
        return await forward(self, request, target, msgspec.json.encode(fields), streams, audio)


async def _read_form(request: ApiRequest) -> tuple[dict[str, Any], bytes]:
    async def content() -> AsyncGenerator[bytes, None]:
        yield request.content

    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidArgumentError("the body must be multipart/form-data, with the audio as file")
    parser = MultiPartParser(request.headers, content(), max_files=1, max_fields=_MAX_FIELDS)
    parser.spool_max_size = len(request.content)  # a container may have no writable /tmp
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidArgumentError(f"the form cannot be read: {error}") from None
    try:
        if (file := form.get("file")) is None or isinstance(file, str):
            raise InvalidArgumentError("the form needs file: the audio, as a part with a file name")
        fields: dict[str, Any] = {
            name.removesuffix("[]"): form.getlist(name) if name.endswith("[]") else form[name]
            for name in form.keys() - {"file"}
        }
        return fields, await file.read()
    finally:
        await form.close()
