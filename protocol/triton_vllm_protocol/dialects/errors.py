"""How our errors look in each API."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

from msgspec.json import encode

from triton_vllm_protocol import errors
from triton_vllm_protocol.errors import Reason, TritonVLLMError

_STATUSES: Final = {
    errors.InvalidArgumentError.code: 400,
    errors.NotFoundError.code: 404,
    errors.ResourceExhaustedError.code: 429,
    errors.PermissionDeniedError.code: 502,  # the gateway's credentials, not the caller's
    errors.UnavailableError.code: 503,
    errors.DeadlineExceededError.code: 504,
}
_TYPES: Final = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES: Final = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_TEI_TYPES: Final = {429: "Overloaded", 503: "Unhealthy"}
_OPENAI_CODES: Final = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


@dataclass(eq=False)
class HttpRefusal(TritonVLLMError):
    """A request that is turned away with a status of its own."""

    status: int
    message: str
    headers: dict[str, str] | None = None
    reason: str = ""


def status_of(error: TritonVLLMError) -> int:
    return error.status if isinstance(error, HttpRefusal) else _STATUSES.get(error.code, 500)


def _openai(error: TritonVLLMError) -> dict[str, Any]:
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = error.reason or _OPENAI_CODES.get(status)
    if error.reason == Reason.CONTEXT_LENGTH:
        code = "context_length_exceeded"
    elif isinstance(error, errors.NotFoundError):
        code = "model_not_found"
    return {"error": {"message": error.message, "type": kind, "param": error.field, "code": code}}


def _anthropic(error: TritonVLLMError) -> dict[str, Any]:
    status = status_of(error)
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def _ollama(error: TritonVLLMError) -> dict[str, Any]:
    return {"error": error.message}


def _tei(error: TritonVLLMError) -> dict[str, Any]:
    status = status_of(error)
    kind = _TEI_TYPES.get(status, "Validation" if status < 500 else "Backend")
    return {"error": error.message, "error_type": kind}


def _responses_event(error: TritonVLLMError) -> bytes:
    """This event is flat, but OpenAI's client raises only on a nested `error`."""
    nested = _openai(error)
    return named_event(nested["error"] | {"type": "error"} | nested)


def data_event(fields: object) -> bytes:
    return b"data: %b\n\n" % encode(fields)


def named_event(fields: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (fields["type"].encode(), encode(fields))


@dataclass(frozen=True)
class ErrorFormat:
    """How a route reports errors."""

    fields: Callable[[TritonVLLMError], object] = _openai
    event: Callable[[TritonVLLMError], bytes | None] = lambda _: None  # ends a failed stream
    status: Callable[[TritonVLLMError], int] = status_of
    ending: bytes = b""

    def body(self, error: TritonVLLMError) -> bytes:
        return encode(self.fields(error)) + self.ending


PLAIN_ERRORS: Final = ErrorFormat()
OPENAI_ERRORS: Final = ErrorFormat(event=lambda error: data_event(_openai(error)))  # and no [DONE]
RESPONSES_ERRORS: Final = ErrorFormat(event=_responses_event)
ANTHROPIC_ERRORS: Final = ErrorFormat(_anthropic, lambda error: named_event(_anthropic(error)))
OLLAMA_ERRORS: Final = ErrorFormat(_ollama, lambda error: encode(_ollama(error)) + b"\n")
TEI_ERRORS: Final = ErrorFormat(_tei)
