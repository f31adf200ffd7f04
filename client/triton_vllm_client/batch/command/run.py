"""From `llm-client`'s flags to a job, and from its end to what the user should do next."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from triton_vllm_client import Retry
from triton_vllm_client.batch.command.dry_run import DryRun
from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.formats import STANDARD_INPUT
from triton_vllm_client.batch.reading.records import ColumnCheck, Reading, Record
from triton_vllm_client.batch.reading.shards import find_shards, read_shards
from triton_vllm_client.batch.running.job import BatchJob, open_job, read_input
from triton_vllm_client.batch.running.options import JobInput, JobOptions
from triton_vllm_client.batch.running.schema import read_schema
from triton_vllm_client.batch.running.server import connect
from triton_vllm_client.batch.running.stats import rows
from triton_vllm_client.batch.screens import LiveScreen, Screen, is_interactive, say
from triton_vllm_client.batch.settings import JobSettings
from triton_vllm_client.batch.tasks import DEFAULT_SAMPLING
from triton_vllm_client.batch.writing.results_file import belongs_to_a_job
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.flags import from_flags
from triton_vllm_protocol.values import json_object


def run_command(args: Namespace, run: Callable[[Coroutine[Any, Any, None]], None]) -> bool:
    """Whether the job is complete, with no failed row. `run` runs a coroutine to its end."""
    options, given = _options(args), _given_settings(args)
    source = _source(args, options.results_file)
    if args.dry_run:
        with read_input(source, given, None, args.limit, say) as (spool, requests):
            dry_run = DryRun(spool, requests)
            run(dry_run.run(partial(connect, args, Retry(max_wait=0))))
        return not dry_run.bad_rows
    screen = LiveScreen() if is_interactive(sys.stderr) else Screen()
    with open_job(source, given, options, screen) as job:
        try:
            run(job.run(partial(connect, args, Retry(max_wait=args.max_wait, batch_job=True))))
            job.export()
        finally:
            succeeded = job.has_begun and _conclude(job)
    return succeeded


def _options(args: Namespace) -> JobOptions:
    return from_flags(
        JobOptions,
        args,
        results_file=args.results_file or ("results.txt" if args.prompt is None else os.devnull),
        one_prompt=args.prompt is not None,
    )


def _given_settings(args: Namespace) -> dict[str, Any]:
    flags = {name: value for name, value in vars(args).items() if value is not None}
    given = {name: flags[name] for name in JobSettings.__struct_fields__ if name in flags}
    try:
        sampling = json_object("--sampling-parameters", args.sampling_parameters or {})
    except InvalidArgumentError as error:
        raise JobError(error.message) from error
    given["sampling_parameters"] = sampling | {n: flags[n] for n in DEFAULT_SAMPLING if n in flags}
    if args.json_schema is not None:
        given["json_schema"] = read_schema(args.json_schema)
    return given


def _source(args: Namespace, results: str) -> JobInput:
    files: dict[str | int, str] = {args.json_schema: "the schema"} if args.json_schema else {}
    if args.prompt is not None:
        return JobInput(
            "--prompt", lambda _: iter([Record(1, {"prompt": args.prompt})]), files=files
        )
    paths = find_shards(
        args.input_prompts, args.input_format, partial(belongs_to_a_job, results), say
    )
    files |= {0 if path == STANDARD_INPUT else path: "the input" for path in paths}
    types: dict[str, set[Any]] = {}

    def read(check: ColumnCheck) -> Iterator[Record]:
        reading = Reading(
            check, say, args.input_format, args.encoding, args.sheet, types, args.all_cells
        )
        return read_shards(paths, reading)

    first, *others = args.input_prompts
    name = f"{first} and {len(others):,} more" if others else first
    folder = Path(os.path.abspath(paths[0])).parent if len(paths) == 1 else Path()
    return JobInput(name, read, folder, files, types)


def _conclude(job: BatchJob) -> bool:
    file = job.journal.file
    finished, failed = job.journal.count()
    if file.resumable:
        name = file.name if file.target.exists() else file.path.name
        say(f"{name}: {finished:,} of {rows(job.total)} saved, {failed:,} failed.")
    if file.resumable and job.source.name != STANDARD_INPUT:
        if finished < job.total or not file.target.exists():
            say("To continue, repeat the job's command with --resume.")
        elif failed:
            say("To redo the failed rows, use --retry-failed, with new settings if need be.")
    return finished == job.total and not failed
