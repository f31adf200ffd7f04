"""What stops a job, and what stops only one row."""

from collections.abc import Iterator
from contextlib import contextmanager


class JobError(Exception):
    """The job cannot start or go on. The message is for the user, and names the remedy."""


class NoServerError(JobError):
    """Nothing answers at the address."""


class RowError(Exception):
    """One row is bad. It fails alone, with this message."""

    code = "INVALID_ARGUMENT"


@contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Around the import of a library that one file format needs."""
    try:
        yield
    except ImportError as error:
        remedy = f"pip install 'triton-vllm[{extra}]'"
        raise JobError(f"{what} needs {error.name}, from an extra: {remedy}") from error
