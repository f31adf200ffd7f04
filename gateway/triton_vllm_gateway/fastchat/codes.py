"""FastChat's errors: status 200, with a text and a code."""

import re
from typing import Final

import msgspec

from triton_vllm_gateway.errors import Dialect, HttpRefusal
from triton_vllm_protocol import errors
from triton_vllm_protocol.errors import InvalidArgumentError, TritonVLLMError

BAD_TYPE: Final = 40001
BAD_KEY: Final = 40101
UNKNOWN_MODEL: Final = 40301
OUT_OF_RANGE: Final = 40302
CONTEXT_OVERFLOW: Final = 40303
OVERLOADED: Final = 42903
INTERNAL: Final = 50001

_CODES: Final = {
    errors.NotFoundError.code: UNKNOWN_MODEL,
    errors.InvalidArgumentError.code: OUT_OF_RANGE,
    errors.ResourceExhaustedError.code: OVERLOADED,
}
_TOO_LONG: Final = re.compile(r"context|max_model_len|maximum model length|max_prompt_bytes")


class BadTypeError(InvalidArgumentError):
    pass


def code_of(error: TritonVLLMError) -> int:
    if isinstance(error, HttpRefusal):
        return BAD_KEY if error.status == 401 else BAD_TYPE
    if isinstance(error, BadTypeError):
        return BAD_TYPE
    if isinstance(error, InvalidArgumentError) and _TOO_LONG.search(error.message):
        return CONTEXT_OVERFLOW
    return _CODES.get(error.code, INTERNAL)


class Whole(Dialect):
    ending = b""

    def error_reply(self, error: TritonVLLMError) -> tuple[int, bytes]:
        status = error.status if isinstance(error, HttpRefusal) else 200
        frame = {"text": error.message, "error_code": code_of(error)}
        return status, msgspec.json.encode(frame) + self.ending


class Framed(Whole):
    ending = b"\0"

    def error_in_stream(self, error: TritonVLLMError) -> bytes:
        return self.error_reply(error)[1]
