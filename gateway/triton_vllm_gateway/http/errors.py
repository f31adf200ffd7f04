"""How our errors look over HTTP."""

from dataclasses import dataclass
from typing import Any, Final

import msgspec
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
    openai_error: dict[str, Any] | None = None  # as vLLM's app gave it
    reason: str = ""


class ErrorFormat:
    """How a family of routes reports errors. This one is OpenAI's, for every route without one."""

    @classmethod
    def response(cls, error: TritonVLLMError) -> Response:
        headers = {"retry-after": "1"} if error.retryable else None
        headers = error.headers if isinstance(error, HttpRefusal) else headers
        return Response(cls.encode(error), cls.status(error), headers, JSON)

    @classmethod
    def event(cls, error: TritonVLLMError) -> bytes | None:
        """The last bytes of a stream that failed, or None to break the connection."""
        return None

    @classmethod
    def status(cls, error: TritonVLLMError) -> int:
        return error.status if isinstance(error, HttpRefusal) else _STATUSES.get(error.code, 500)

    @classmethod
    def fields(cls, error: TritonVLLMError) -> dict[str, Any]:
        if isinstance(error, HttpRefusal) and error.openai_error:
            return {"error": error.openai_error}
        status = cls.status(error)
        usual = "BadRequestError" if status < 500 else "InternalServerError"
        kind = _OPENAI_TYPES.get(status, usual)
        return {"error": {"message": error.message, "type": kind, "param": None, "code": status}}

    @classmethod
    def encode(cls, error: TritonVLLMError) -> bytes:
        return msgspec.json.encode(cls.fields(error))
