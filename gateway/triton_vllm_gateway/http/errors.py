"""How our errors look over HTTP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

from msgspec.json import encode
from starlette.responses import Response

from triton_vllm_gateway.http.responses import JSON
from triton_vllm_protocol import errors
from triton_vllm_protocol.errors import TritonVLLMError

_STATUSES: Final = {
    errors.InvalidArgumentError.code: 400,
    errors.NotFoundError.code: 404,
    errors.ResourceExhaustedError.code: 429,
    errors.PermissionDeniedError.code: 502,  # the gateway's credentials, not the caller's
    errors.UnavailableError.code: 503,
    errors.DeadlineExceededError.code: 504,
}
_OPENAI_TYPES: Final = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
}


@dataclass(eq=False)
class HttpRefusal(TritonVLLMError):
    """A request that is turned away with a status of its own."""

    status: int
    message: str
    headers: dict[str, str] | None = None
    relayed: dict[str, Any] | None = None  # the body that vLLM's app gave
    reason: str = ""


def status_of(error: TritonVLLMError) -> int:
    return error.status if isinstance(error, HttpRefusal) else _STATUSES.get(error.code, 500)


def openai_error(error: TritonVLLMError) -> dict[str, Any]:
    if isinstance(error, HttpRefusal) and error.relayed:
        return error.relayed
    status = status_of(error)
    kind = _OPENAI_TYPES.get(status, "BadRequestError" if status < 500 else "InternalServerError")
    return {"error": {"message": error.message, "type": kind, "param": None, "code": status}}


@dataclass(frozen=True)
class ErrorFormat:
    """How a route reports errors."""

    fields: Callable[[TritonVLLMError], object] = openai_error
    status: Callable[[TritonVLLMError], int] = status_of
    ending: bytes = b""
    event: Callable[[TritonVLLMError], bytes | None] = lambda _: None  # ends a failed stream

    def response(self, error: TritonVLLMError) -> Response:
        headers = {"retry-after": "1"} if error.retryable else None
        headers = error.headers if isinstance(error, HttpRefusal) else headers
        return Response(encode(self.fields(error)) + self.ending, self.status(error), headers, JSON)
