"""The rows of a job, and what became of each."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from triton_vllm_client import Choice, Usage
from triton_vllm_client.batch.reading.records import Record
from triton_vllm_client.batch.reading.spool import Spool
from triton_vllm_client.batch.settings import JobSettings


@dataclass(slots=True)
class Row:
    """One record in one iteration on one adapter."""

    position: int  # in the results
    record: Record
    number: int  # the id, unless the record has its own
    iteration: int
    adapter: str | None
    files_checksum: int = 0  # of the pictures or the sound that it was answered for, if any

    @property
    def id(self) -> Any:
        own = self.record.cell("id")
        return self.number if own is None else own


def checksum_of(files: list[bytes]) -> int:
    """Of 31 bits, and 0 only for no files."""
    sums = b"".join(zlib.crc32(file).to_bytes(4) for file in files)
    return zlib.crc32(sums) >> 1 | 1 if files else 0


@dataclass(slots=True)
class RowResult:
    prompt: str
    error: str | None = None
    error_code: str = ""
    choices: tuple[Choice, ...] = ()  # a failed row keeps the answer that failed it
    is_reply: bool = False  # to a chat, where the text does not continue the prompt
    usage: Usage = Usage()  # noqa: RUF009 (frozen)
    prompt_logprobs: Any = None
    answer: Any = None  # parsed, under a schema
    outputs: dict[str, Any] = field(default_factory=dict)  # of the tasks other than generation
    first_token_seconds: float | None = None
    total_seconds: float | None = None


def expand(spool: Spool, settings: JobSettings, start: int = 0) -> Iterator[Row]:
    """The job's rows, from the record that holds the position `start`."""
    adapters = settings.adapters
    position = start - start % len(adapters)
    first, skipped = divmod(start // len(adapters), spool.rows)
    for iteration in range(first, settings.iterations):
        number = settings.offset + iteration * spool.rows + skipped
        for record in spool.after(skipped):
            for adapter in adapters:
                yield Row(position, record, number, iteration, adapter)
                position += 1
            number += 1
        skipped = 0
