"""vLLM's failures as ours."""

from vllm import exceptions
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from triton_vllm_protocol.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    TritonVLLMError,
)
from triton_vllm_server.engine.interface import engine_stopped


def translate(error: Exception, *, engine_died: bool) -> Exception:
    """What is no fault of the request, nor a known one of the engine, is returned as it is."""
    if isinstance(error, EngineGenerateError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    if isinstance(error, TritonVLLMError):
        return error
    if engine_died or isinstance(error, EngineDeadError):
        return engine_stopped("its process died")
    if isinstance(error, exceptions.QueueOverflowError | exceptions.MaxQueuedTokensError):
        return ResourceExhaustedError("the engine's queue is full; try again later")
    if isinstance(error, exceptions.VLLMValidationError | ValueError):
        return InvalidArgumentError(str(error) or type(error).__name__)
    return error
