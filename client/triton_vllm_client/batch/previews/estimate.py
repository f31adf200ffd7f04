"""`--estimate`: a job's tokens and time, from running some of its rows.

A few rows say little of the speed of a full batch. So ever larger samples are run until one has
taken some seconds, and the time comes from that one.
"""

import dataclasses
import os
import random
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any, Final

from msgspec import Struct

from triton_vllm_client.batch.reading.records import Record
from triton_vllm_client.batch.reading.spool import Spool
from triton_vllm_client.batch.running.job import open_job
from triton_vllm_client.batch.running.options import Connect, JobInput, JobOptions
from triton_vllm_client.batch.running.stats import JobStats, duration, rows
from triton_vllm_client.batch.screens import Screen
from triton_vllm_client.batch.settings import JobSettings

_SAMPLES: Final = (8, 32, 128, 512, 2048)
_ENOUGH_SECONDS: Final = 3.0


class Estimate(Struct, frozen=True):
    rows: int
    prompt_tokens: int
    completion_tokens: int
    seconds: float
    sampled_rows: int
    failed_rows: int  # of those

    def __str__(self) -> str:
        generated = f" and generate {self.completion_tokens:,}" * bool(self.completion_tokens)
        return (
            f"{rows(self.rows)} would read about {self.prompt_tokens:,} tokens{generated}, in "
            f"about {duration(self.seconds)}. That goes by {rows(self.sampled_rows)}, of which "
            f"{self.failed_rows:,} failed."
        )


class _Silent(Screen):
    def say(self, text: str) -> None:
        pass

    def show_progress(self, *_: Any) -> None:
        pass


async def estimate(
    source: JobInput,
    given: Mapping[str, Any],
    options: JobOptions,
    spool: Spool,
    settings: JobSettings,
    connect: Connect,
) -> Estimate:
    """`spool` and `settings` are what `read_input` has made of `source` and `given`."""
    quick = JobOptions(
        results_file=os.devnull,
        concurrency=options.concurrency,
        max_wait=options.max_wait,
        interactive=options.interactive,
    )
    runs, once = list[JobStats](), {**given, "iterations": 1}
    async with connect(settings.model, lambda _: None) as client:
        for sample in _samples(spool):
            part = dataclasses.replace(source, read=lambda _, own=sample: iter(own))  # type: ignore[misc]
            with open_job(part, once, quick, _Silent()) as job:
                await job.run(lambda *_: nullcontext(client))
            if not runs or job.stats.done >= runs[-1].done:
                pace = (seconds := job.stats.seconds) / job.stats.done
            runs.append(job.stats)
            if seconds > _ENOUGH_SECONDS and len(runs) > 1:  # the first may have woken the model
                break
    total, done = (
        spool.rows * settings.iterations * len(settings.adapters),
        sum(e.done for e in runs),
    )
    read = round(sum(each.prompt_tokens for each in runs) * total / done)
    made = round(sum(each.completion_tokens for each in runs) * total / done)
    return Estimate(total, read, made, pace * total, done, sum(each.failed for each in runs))


def _samples(spool: Spool) -> Iterator[list[Record]]:
    """From all over the input, since files are often sorted. No row is in two."""
    readable = sum(not each.fault for each in spool)
    places = random.Random(0).sample(range(readable), min(sum(_SAMPLES), readable))
    for size in _SAMPLES:
        if chosen := set(places[:size]):
            records = enumerate(each for each in spool if not each.fault)
            yield [record for place, record in records if place in chosen]
        del places[:size]
