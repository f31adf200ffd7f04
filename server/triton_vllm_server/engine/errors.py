"""vLLM's failures as ours."""

import re
from argparse import Namespace

from vllm import exceptions
from vllm.v1.engine.exceptions import EngineDeadError

from triton_vllm_protocol.errors import (
    InvalidArgumentError,
    Reason,
    TritonVLLMError,
)
from triton_vllm_server.engine.interface import engine_stopped

_TOO_LONG = ("input_text", "input_tokens")  # the parameter at fault when a prompt does not fit
_FLAG = re.compile(r"(?<![\w-])--([a-z][a-z-]+)")


def translate(error: Exception, args: Namespace, *, engine_died: bool) -> Exception:
    """What is no fault of the request, nor a known one of the engine, is returned as it is."""
    if isinstance(error, InvalidArgumentError):
        return error.copy(_name_settings(error.message, args))
    if isinstance(error, TritonVLLMError):
        return error
    if engine_died or isinstance(error, EngineDeadError):
        return engine_stopped("its process died")
    if isinstance(error, exceptions.VLLMClientError | ValueError):
        return translate(refusal_of(error), args, engine_died=False)
    return error


def refusal_of(error: Exception, before: str = "", hint: str = "") -> InvalidArgumentError:
    if getattr(error, "parameter", None) in _TOO_LONG:
        return InvalidArgumentError(f"{before}{error}", Reason.CONTEXT_LENGTH)
    return InvalidArgumentError(f"{before}{str(error) or type(error).__name__}{hint}")


def _name_settings(message: str, args: Namespace) -> str:
    """vLLM's messages name flags of `vllm serve`, which we have as keys."""

    def setting(flag: re.Match[str]) -> str:
        key = flag[1].replace("-", "_")
        return f"model.json's {key}" if key in args else flag[0]

    return _FLAG.sub(setting, message)
