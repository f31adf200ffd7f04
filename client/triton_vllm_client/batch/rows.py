"""The rows of a job, and what became of each."""

from collections.abc import Iterator
from dataclasses import dataclass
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

    @property
    def id(self) -> Any:
        own = self.record.cell("id")
        return self.number if own is None else own


@dataclass(slots=True)
class RowResult:
    prompt: str
    error: str | None = None
    choices: tuple[Choice, ...] = ()  # a failed row keeps the answer that failed it
    is_reply: bool = False  # to a chat, where the text does not continue the prompt
    usage: Usage = Usage()  # noqa: RUF009 (frozen)
    prompt_logprobs: Any = None
    answer: Any = None  # parsed, under a schema
    embedding: list[float] | None = None
    first_token_seconds: float | None = None
    total_seconds: float | None = None


def expand(spool: Spool, settings: JobSettings) -> Iterator[Row]:
    adapters, position = settings.adapters, 0
    for iteration in range(settings.iterations):
        for number, record in enumerate(spool, settings.offset + iteration * spool.rows):
            for adapter in adapters:
                yield Row(position, record, number, iteration, adapter)
                position += 1
