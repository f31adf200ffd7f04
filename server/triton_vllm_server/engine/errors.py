"""vLLM's failures as ours."""

import re
from argparse import Namespace

from vllm import exceptions
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from triton_vllm_protocol.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    TritonVLLMError,
    UnavailableError,
)
from triton_vllm_server.engine.interface import engine_stopped

_FLAG = re.compile(r"(?<![\w-])--([a-z][a-z-]+)")


def translate(error: Exception, args: Namespace, *, engine_died: bool) -> Exception:
    """What is no fault of the request, nor a known one of the engine, is returned as it is."""
    if isinstance(error, EngineGenerateError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    if isinstance(error, TritonVLLMError):
        return error
    if engine_died or isinstance(error, EngineDeadError):
        return engine_stopped("its process died")
    if isinstance(error, exceptions.QueueOverflowError | exceptions.MaxQueuedTokensError):
        return ResourceExhaustedError("the engine's queue is full; try again later")
    if isinstance(error, exceptions.GracefulHTTPError):
        return UnavailableError(str(error))
    if isinstance(error, exceptions.VLLMClientError | ValueError):
        return InvalidArgumentError(name_settings(str(error) or type(error).__name__, args))
    return error


def name_settings(message: str, args: Namespace) -> str:
    """vLLM's messages name flags of `vllm serve`, which we have as keys."""

    def setting(flag: re.Match[str]) -> str:
        key = flag[1].replace("-", "_")
        return f"model.json's {key}" if key in args else flag[0]

    return _FLAG.sub(setting, message)
