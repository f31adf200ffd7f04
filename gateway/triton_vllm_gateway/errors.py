"""How our errors look over HTTP."""

from typing import Any, Final

import msgspec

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


class HttpRefusal(TritonVLLMError):
    """A request that is turned away for a reason that only HTTP knows."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers or {}


def status_of(error: TritonVLLMError) -> int:
    return error.status if isinstance(error, HttpRefusal) else _STATUSES.get(error.code, 500)


def headers_of(error: TritonVLLMError) -> dict[str, str]:
    if isinstance(error, HttpRefusal):
        return error.headers
    return {"retry-after": "1"} if error.retryable else {}


def openai_error(error: TritonVLLMError) -> dict[str, Any]:
    status = status_of(error)
    kind = _OPENAI_TYPES.get(status, "BadRequestError" if status < 500 else "InternalServerError")
    return {"error": {"message": error.message, "type": kind, "param": None, "code": status}}


class Dialect:
    """How a family of routes reports errors. This one is for OpenAI's shape, without framing."""

    def error_reply(self, error: TritonVLLMError) -> tuple[int, bytes]:
        return status_of(error), msgspec.json.encode(openai_error(error))

    def error_in_stream(self, error: TritonVLLMError) -> bytes | None:
        """The last bytes of a stream that failed, or None to break the connection."""
        return None
