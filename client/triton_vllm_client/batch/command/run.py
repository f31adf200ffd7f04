"""From `llm-client`'s flags to a job, and from its end to what the user should do next."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from triton_vllm_client import Retry
from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.previews.dry_run import DryRunner
from triton_vllm_client.batch.previews.estimate import estimate
from triton_vllm_client.batch.reading.formats import STANDARD_INPUT
from triton_vllm_client.batch.reading.records import ColumnCheck, Reading, Record
from triton_vllm_client.batch.reading.shards import find_shards, read_shards
from triton_vllm_client.batch.running.job import BatchJob, open_job, read_input
from triton_vllm_client.batch.running.options import JobInput, JobOptions
from triton_vllm_client.batch.running.schema import read_schema
from triton_vllm_client.batch.running.server import connect
from triton_vllm_client.batch.running.stats import rows
from triton_vllm_client.batch.scoring.text import report_text
from triton_vllm_client.batch.screens import (
    LiveScreen,
    Screen,
    is_interactive,
    printable,
    say,
    write,
)
from triton_vllm_client.batch.settings import JobSettings
from triton_vllm_client.batch.tasks import DEFAULT_SAMPLING
from triton_vllm_client.batch.writing.results_file import REPORT_SUFFIX, belongs_to_a_job
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.flags import from_flags
from triton_vllm_protocol.values import json_object

_Run = Callable[[Coroutine[Any, Any, None]], None]


def run_command(args: Namespace, run: _Run) -> bool:
    """Whether the job is complete, with no failed row. `run` runs a coroutine to its end."""
    options, given = _options(args), given_settings(args)
    source = _source(args, options.results_file)
    if args.dry_run or args.estimate:
        return _preview(args, source, given, options, run)
    screen = LiveScreen() if is_interactive(sys.stderr) else Screen()
    with open_job(source, given, options, screen) as job:
        try:
            run(job.run(partial(connect, args, Retry(max_wait=args.max_wait, batch_job=True))))
            job.export()
            if report := job.score():
                screen.print(report_text(report) + "\n")
                say(f"The report is in {job.journal.file.name}{REPORT_SUFFIX}.")
        finally:
            succeeded = job.has_begun and _conclude(job)
    return succeeded


def _preview(
    args: Namespace, source: JobInput, given: dict[str, Any], options: JobOptions, run: _Run
) -> bool:
    def show(text: str) -> None:
        if not write(sys.stdout, printable(text)):
            raise BrokenPipeError

    async def show_estimate() -> None:
        patient = partial(connect, args, Retry(max_wait=args.max_wait, batch_job=True))
        show(f"{await estimate(source, given, options, spool, requests.settings, patient)}\n")

    with read_input(source, given, None, args.limit, say) as (spool, requests):
        if args.estimate:
            run(show_estimate())
            return True
        runner = DryRunner(spool, requests, show, args.verbose)
        run(runner.run(partial(connect, args, Retry(max_wait=0))))
    say(runner.summary())
    return not runner.totals.bad_rows


def _options(args: Namespace) -> JobOptions:
    return from_flags(
        JobOptions,
        args,
        results_file=args.results_file or ("results.txt" if args.prompt is None else os.devnull),
        one_prompt=args.prompt is not None,
    )


def given_settings(args: Namespace) -> dict[str, Any]:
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
