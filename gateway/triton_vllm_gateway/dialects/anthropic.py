"""Anthropic's API."""

from functools import partial
from typing import Any, Final

from msgspec.json import encode

from triton_vllm_gateway.api import Api
from triton_vllm_gateway.dialects.relay import CHAT_EXAMPLE, relay
from triton_vllm_gateway.http.errors import ErrorFormat, status_of
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.tasks import COUNT_MESSAGES, MESSAGES

_TYPES: Final = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def _fields(error: TritonVLLMError) -> dict[str, Any]:
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def _event(error: TritonVLLMError) -> bytes:
    return b"event: error\ndata: %b\n\n" % encode(_fields(error))


class AnthropicApi(Api):
    def operations(self) -> list[Operation]:
        chat, errors = partial(relay, self), ErrorFormat(_fields, event=_event)
        count = partial(relay, self, streams=False)
        return [
            Operation("POST", MESSAGES, chat, "Answer a chat", CHAT_EXAMPLE, errors),
            Operation("POST", COUNT_MESSAGES, count, "Count its tokens", CHAT_EXAMPLE, errors),
        ]
