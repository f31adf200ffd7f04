"""Routes that vLLM's own handlers answer, inside the server. The gateway picks the model."""

from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from typing import Any, Final

import msgspec
from starlette.responses import Response

from triton_vllm_client import HttpReply
from triton_vllm_gateway.api import BACKGROUND_TIER, Api
from triton_vllm_gateway.dialects.pipelines import answer_by_pipeline
from triton_vllm_gateway.http.errors import HttpRefusal
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import event_stream
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.model_names import Target
from triton_vllm_protocol.tasks import ROUTES

CHAT_EXAMPLE: Final = {
    "model": "vllm_model",
    "messages": [{"role": "user", "content": "Hello"}],
    "max_tokens": 16,
    "stream": False,
}


class _Envelope(msgspec.Struct):
    """All that the gateway reads of a body. The rest is skipped, not built."""

    model: str | None = None
    stream: Any = False
    service_tier: Any = None


_ENVELOPE: Final = msgspec.json.Decoder(_Envelope)


async def relay(api: Api, request: ApiRequest, streams: bool = True) -> Response:
    try:
        envelope = _ENVELOPE.decode(request.content)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        request.fields()  # raises, with the better message, for all but a mistyped name
        raise InvalidArgumentError("model must be a string") from None
    target = await api.admit(request, envelope.model, ROUTES[request.scope["path"]] or "generate")
    body = _with_default_length(request.content, api.settings.default_max_tokens)
    request.background |= envelope.service_tier == BACKGROUND_TIER
    streams = streams and str(envelope.stream).lower() in ("true", "1")
    return await forward(api, request, target, body, streams)


async def forward(
    api: Api, request: ApiRequest, target: Target, body: bytes, streams: bool, file: bytes = b""
) -> Response:
    if target.status.pipeline_inputs:
        return await answer_by_pipeline(api, request, target)
    path, options = request.scope["path"], target.address | request.labels
    call = api.client.relay(path, body, file=file, reply_model=target.name, **options)
    if streams:
        return event_stream(_events(call))
    async with call as reply:
        await _raise_for_status(reply)
        return Response(await _read(reply), reply.status, media_type=reply.content_type)


async def _events(call: AbstractAsyncContextManager[HttpReply]) -> AsyncGenerator[bytes, None]:
    async with call as reply:
        await _raise_for_status(reply)
        async for piece in reply:
            yield piece


async def _raise_for_status(reply: HttpReply) -> None:
    """vLLM words some refusals in OpenAI's shape even on Anthropic's route."""
    if reply.status >= 400:
        body = msgspec.json.decode(await _read(reply))
        raise HttpRefusal(reply.status, body["error"]["message"], relayed=body)


async def _read(reply: HttpReply) -> bytes:
    return b"".join([piece async for piece in reply])


def _with_default_length(body: bytes, max_tokens: int | None) -> bytes:
    """The backend applies it, since only there can it yield to a nearly full context."""
    if max_tokens is None:
        return body
    fields = body.partition(b"{")[2].lstrip()
    comma = b"" if fields.startswith(b"}") else b","
    return b'{"default_max_tokens":%d%b%b' % (max_tokens, comma, fields)
