"""The one error tree. A gRPC stream loses the status, so the code travels in the text."""

from enum import StrEnum
from typing import ClassVar, Self


class Reason(StrEnum):
    """What a program may need to know of a failure, beyond its code."""

    ENGINE_STOPPED = "engine_stopped"  # it died while it held this request
    ENGINE_STALLED = "engine_stalled"  # it was replaced for making no progress, likewise
    CONTEXT_LENGTH = "context_length"  # the prompt and its answer do not fit the model
    CONNECTION_LOST = "connection_lost"  # the server, or the way to it, went while it was open
    KEEPS_CRASHING = "keeps_crashing"  # given up: too many engines or servers died under it
    INSUFFICIENT_QUOTA = "insufficient_quota"  # the key has used up its month's tokens
    NOT_A_LANGUAGE_MODEL = "not_a_language_model"  # another backend's model, without our tensors
    RECOVERING = "recovering"  # its engine is being rebuilt
    LOAD_FAILED = "load_failed"  # the model cannot load until its operator mends it
    OTHER_WEIGHTS = "other_weights"  # the model or adapter is not the one that answered before


class TritonVLLMError(Exception):
    """Base of every error. `str(error)` is the wire form, `CODE: message`."""

    code: ClassVar[str] = "UNKNOWN"
    retryable: ClassVar[bool] = False

    field: str | None = None  # the one at fault, where this side of the wire has found it

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.reason = reason  # a `Reason`, or none

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"

    def copy(self, message: str | None = None) -> Self:
        """The same kind, reason and cause. Each task that raises a shared error needs its own."""
        error = type(self)(self.message if message is None else message, self.reason)
        error.__cause__ = self.__cause__
        return error

    def without_frames(self) -> Self:
        """For one that is kept after it was caught. Its frames would hold their request in a
        cycle, and Python's collector counts objects, not bytes."""
        link: BaseException | None = self
        while link is not None and link.__traceback__ is not None:
            link.__traceback__ = None
            link = link.__cause__ or link.__context__
        return self


class InvalidArgumentError(TritonVLLMError):
    """The request is wrong and would fail again."""

    code = "INVALID_ARGUMENT"


class NotFoundError(TritonVLLMError):
    """There is no such model, adapter or route."""

    code = "NOT_FOUND"


class FailedPreconditionError(TritonVLLMError):
    """The operator must mend something first, such as a broken adapter."""

    code = "FAILED_PRECONDITION"


class PermissionDeniedError(TritonVLLMError):
    """The server, or a proxy before it, refused the caller's credentials."""

    code = "PERMISSION_DENIED"


class ResourceExhaustedError(TritonVLLMError):
    """The server is overloaded."""

    code = "RESOURCE_EXHAUSTED"
    retryable = True


class UnavailableError(TritonVLLMError):
    """The server cannot be reached, is draining, or is rebuilding its engine."""

    code = "UNAVAILABLE"
    retryable = True


class DeadlineExceededError(TritonVLLMError):
    """The caller's time ran out."""

    code = "DEADLINE_EXCEEDED"


class RequestCancelledError(TritonVLLMError):
    """The caller aborted the request."""

    code = "CANCELLED"


class InternalError(TritonVLLMError):
    """A fault in the server."""

    code = "INTERNAL"


ERRORS_BY_CODE = {error.code: error for error in TritonVLLMError.__subclasses__()}


def parse_error(text: str, reason: str = "") -> TritonVLLMError:
    """Rebuild an error from its wire form. Text without a known code gives the base class."""
    code, _, message = text.partition(": ")
    if code in ERRORS_BY_CODE:
        return ERRORS_BY_CODE[code](message, reason)
    return TritonVLLMError(text, reason)
