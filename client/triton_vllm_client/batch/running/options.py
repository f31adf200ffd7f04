"""What the command or `map` gives a job, beside the settings that shape its answers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from triton_vllm_client import Client, RetryReport
from triton_vllm_client.batch.reading.records import ColumnCheck, Record

Connect = Callable[[str, Callable[[RetryReport], None]], AbstractAsyncContextManager[Client]]
"""Takes the default model, and whom to tell of retries."""


@dataclass(frozen=True)
class JobInput:
    name: str
    read: Callable[[ColumnCheck], Iterator[Record]]
    folder: Path = Path()  # where the paths of pictures and sounds begin
    files: Mapping[str | int, str] = field(default_factory=dict)  # to protect, and their names
    arrow_types: Mapping[str, set[Any]] = field(default_factory=dict)  # known once it is read


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Those that have a flag are named after it."""

    results_file: str
    concurrency: int | None  # None goes by what the server can run
    max_wait: float
    results_format: str | None = None
    limit: int | None = None
    expected: Sequence[str] = ()
    resume: bool = False
    overwrite: bool = False
    retry_failed: bool = False
    stream_timeout: float | None = None
    streaming_mode: bool = False
    verbose: bool = False
    interactive: bool = False
    one_prompt: bool = False
    read_back: bool = False  # the caller wants the rows too, whatever the results' format
    reword: Callable[[str], str] = str  # puts the caller's own names in place of flags
