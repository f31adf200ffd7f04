"""FastChat's errors: status 200, with a text and a code."""

from typing import Any, Final

from msgspec.json import encode

from triton_vllm_gateway.http.errors import ErrorFormat, HttpRefusal
from triton_vllm_protocol import errors
from triton_vllm_protocol.errors import InvalidArgumentError, Reason, TritonVLLMError

BAD_TYPE: Final = 40001
CONTEXT_OVERFLOW: Final = 40303
INTERNAL: Final = 50001

_CODES: Final = {
    errors.NotFoundError.code: 40301,
    errors.InvalidArgumentError.code: 40302,
    errors.ResourceExhaustedError.code: 42903,
}
_REFUSALS: Final = {401: 40101, 403: 40103, 429: 42901}


class BadTypeError(InvalidArgumentError):
    pass


def _code_of(error: TritonVLLMError) -> int:
    if isinstance(error, HttpRefusal):
        return _REFUSALS.get(error.status, BAD_TYPE)
    if isinstance(error, BadTypeError):
        return BAD_TYPE
    if error.reason == Reason.CONTEXT_LENGTH:
        return CONTEXT_OVERFLOW
    return _CODES.get(error.code, INTERNAL)


def _fields(error: TritonVLLMError) -> dict[str, Any]:
    return {"text": error.message, "error_code": _code_of(error)}


def _status(error: TritonVLLMError) -> int:
    return error.status if isinstance(error, HttpRefusal) else 200


WHOLE: Final = ErrorFormat(_fields, _status)
FRAMED: Final = ErrorFormat(_fields, _status, b"\0", lambda error: encode(_fields(error)) + b"\0")
