"""Translates gRPC's and Triton's own failures into the error tree."""

import re
from typing import Final

import grpc

from triton_vllm_client._settings import KEY_VARIABLE
from triton_vllm_protocol.errors import (
    ERRORS_BY_CODE,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    PermissionDeniedError,
    Reason,
    ResourceExhaustedError,
    TritonVLLMError,
    UnavailableError,
    parse_error,
)

_CODED: Final = re.compile(rf"(?:in ensemble '[^']*', )*((?:{'|'.join(ERRORS_BY_CODE)}): .*)", re.S)
_NOT_LOADED: Final = re.compile(
    r"unknown model|no available versions|not at ready state|Server (is )?(not ready|stopping)"
)
_MISSING: Final = re.compile(r"unknown model: .* (is not found|has no available versions)", re.S)
_TOO_LONG: Final = re.compile(r"INVALID_ARGUMENT: .*maximum (context|model) length")
_STUB_LOST: Final = re.compile(r"[Ss]tub process|shared memory pool")
_WRONG_TENSORS: Final = re.compile(r"unexpected (inference|shape)|expected \d+ inputs|data-type")
_DIAL_NOISE: Final = re.compile(r"failed to connect to all addresses; last error: (\w+: )?")
_TLS_TROUBLE: Final = re.compile(r"handshake|ssl|tls|certificate|peer name|verification", re.I)
_HTTP_1: Final = re.compile(r"http1|HTTP/1|SETTINGS|ALPN")
_HUNG_UP: Final = re.compile(r"socket closed|reset by peer|end of tcp|broken pipe", re.I)


class ModelNotReadyError(UnavailableError):
    """Triton is stopping or loading, and did not pass the request on. Older ones still run."""


def lost(message: str) -> UnavailableError:
    return UnavailableError(message, Reason.CONNECTION_LOST)


def _from_backend(text: str) -> TritonVLLMError:
    """Plain tensors give no reason, so here alone an error's words are read."""
    if text.startswith("UNAVAILABLE: the engine stopped"):
        is_stall = "(stall_timeout)" in text
        return parse_error(text, Reason.ENGINE_STALLED if is_stall else Reason.ENGINE_STOPPED)
    if text.startswith("UNAVAILABLE: the model cannot load"):
        return parse_error(text, Reason.LOAD_FAILED)
    return parse_error(text, Reason.CONTEXT_LENGTH if _TOO_LONG.match(text) else "")


def from_response(text: str, server: object) -> TritonVLLMError:
    """For the error text of a response on a stream."""
    if coded := _CODED.fullmatch(text):
        return _from_backend(coded[1])
    if _NOT_LOADED.search(text):
        return ModelNotReadyError(f"{server} is stopping, or loading the model: {text}")
    if _STUB_LOST.search(text):
        return lost(f"{server}: {text}")
    if "maximum queue size" in text:
        return ResourceExhaustedError(text)
    if _WRONG_TENSORS.search(text):
        return InvalidArgumentError(text)
    return InternalError(text)


def comes_from_triton(error: grpc.aio.AioRpcError) -> bool:
    return bool(_NOT_LOADED.search(error.details() or ""))


def met_http(error: grpc.aio.AioRpcError) -> bool:
    return bool(_HTTP_1.search(error.details() or ""))


def names_missing_model(error: grpc.aio.AioRpcError) -> bool:
    return bool(_MISSING.search(error.details() or ""))


def from_rpc(error: grpc.aio.AioRpcError, server: object, *, connected: bool) -> TritonVLLMError:
    """For the status of a whole gRPC call."""
    translated = _translate(error.code(), error.details() or "", server, connected)
    # Its traceback holds the gRPC call, and the call holds its socket open.
    translated.__cause__ = error.with_traceback(None)
    return translated


def _translate(
    code: grpc.StatusCode, details: str, server: object, connected: bool
) -> TritonVLLMError:
    codes = grpc.StatusCode
    if code in (codes.UNAUTHENTICATED, codes.PERMISSION_DENIED) or "is restricted" in details:
        hint = f" (set {KEY_VARIABLE}, or api_key=)" if "API key" in details else ""
        return PermissionDeniedError(f"{server} refused the call: {details}{hint}")
    if code is codes.UNIMPLEMENTED:
        return FailedPreconditionError(f"{server} is not Triton's gRPC service: {details}")
    if code is codes.RESOURCE_EXHAUSTED:
        return ResourceExhaustedError(f"{server}: {details}")
    if _NOT_LOADED.search(details):
        return ModelNotReadyError(f"{server} is stopping, or loading the model: {details}")
    if connected:
        return lost(f"lost the connection to {server}: {details}")
    if code is codes.DEADLINE_EXCEEDED:
        return UnavailableError(f"cannot reach {server}: it does not answer")
    reason = _DIAL_NOISE.sub("", details)
    if _TLS_TROUBLE.search(reason):
        reason += " (check the TLS settings and certificates on both sides)"
    elif _HTTP_1.search(reason):
        reason += " (this may be Triton's HTTP port, not its gRPC port)"
    elif _HUNG_UP.search(reason):
        reason += " (it may want TLS or a client certificate, or not be a gRPC port)"
    return UnavailableError(f"cannot reach {server}: {reason}")
