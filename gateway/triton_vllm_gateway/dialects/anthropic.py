"""Anthropic's API."""

from functools import partial
from typing import Any, Final

from triton_vllm_gateway.api import Api
from triton_vllm_gateway.dialects.relay import CHAT_EXAMPLE, relay
from triton_vllm_gateway.http.errors import ErrorFormat
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_protocol.errors import TritonVLLMError

_TYPES: Final = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class _AnthropicErrors(ErrorFormat):
    @classmethod
    def fields(cls, error: TritonVLLMError) -> dict[str, Any]:
        status = cls.status(error)
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    @classmethod
    def event(cls, error: TritonVLLMError) -> bytes:
        return b"event: error\ndata: %b\n\n" % cls.encode(error)


class AnthropicApi(Api):
    def operations(self) -> list[Operation]:
        chat = partial(relay, self)
        return [
            Operation("POST", "/v1/messages", chat, "Answer a chat", CHAT_EXAMPLE, _AnthropicErrors)
        ]
