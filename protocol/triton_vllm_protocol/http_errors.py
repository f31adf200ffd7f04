"""A refusal by one of vLLM's HTTP routes, for callers that do not speak HTTP."""

from typing import Final

from msgspec import Struct, json

from triton_vllm_protocol.errors import InvalidArgumentError, Reason

TOO_LONG: Final = ("input_text", "input_tokens")
"""What vLLM calls the parameter at fault when a prompt does not fit."""


class _Cause(Struct):
    message: str
    param: str | None = None


class _Refusal(Struct):
    error: _Cause


def read_refusal(body: bytes) -> InvalidArgumentError:
    """For a status of 400 or more. The server's own faults never come as a reply."""
    cause = json.decode(body, type=_Refusal).error
    reason = Reason.CONTEXT_LENGTH if cause.param in TOO_LONG else ""
    return InvalidArgumentError(cause.message, reason)
