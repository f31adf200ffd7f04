"""From any exception to the ending that its client gets."""

import logging

from triton_vllm_protocol.errors import InternalError, TritonVLLMError

_log = logging.getLogger(__name__)


def coded(error: Exception) -> TritonVLLMError:
    if isinstance(error, TritonVLLMError):
        return error.without_frames()
    _log.error("a request failed unexpectedly", exc_info=error)
    return InternalError(f"{type(error).__name__}: {error}")


def wire_text(error: TritonVLLMError) -> str:
    """vLLM's messages can quote a whole schema, or text that UTF-8 cannot hold."""
    return str(error)[:2000].encode(errors="backslashreplace").decode().replace("\0", "\\x00")
