"""One run: read the rows, run them, write the results. What needs no server is checked first."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from triton_vllm_client import Retry
from triton_vllm_client.batch.display import Display
from triton_vllm_client.batch.dry_run import DryRun
from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.flags import CONCURRENCY_PER_ADDRESS
from triton_vllm_client.batch.job_record import InputSummary, JobRecord, ServedModel, earlier_record
from triton_vllm_client.batch.reading.formats import STANDARD_INPUT, input_name, read_records
from triton_vllm_client.batch.reading.records import Record
from triton_vllm_client.batch.reading.spool import Spool
from triton_vllm_client.batch.requests import RequestBuilder
from triton_vllm_client.batch.rows import Row, expand
from triton_vllm_client.batch.runner import RowRunner
from triton_vllm_client.batch.schema import AnswerValidator
from triton_vllm_client.batch.server import connect
from triton_vllm_client.batch.settings import JobSettings, read_settings
from triton_vllm_client.batch.stats import JobStats, rows
from triton_vllm_client.batch.terminal import say
from triton_vllm_client.batch.writing.formats import FORMATS, format_of
from triton_vllm_client.batch.writing.journal import ResultsJournal, storage_errors
from triton_vllm_client.batch.writing.results_file import ResultsFile


@contextmanager
def open_job(args: Namespace) -> Iterator["BatchJob | DryRun"]:
    if args.dry_run:
        with _read_input(args, JobSettings(), args.limit) as (spool, requests):
            yield DryRun(args, spool, requests)
        return
    with ExitStack() as stack:
        file = stack.enter_context(closing(_results_file(args)))
        defaults, limit = JobSettings(), args.limit
        if not (earlier := earlier_record(args, file)):
            kind = format_of(file.name, args.results_format)
        else:
            kind = args.results_format or earlier.results_format
            if not args.resume:  # --retry-failed alone starts from what was recorded
                defaults = earlier.latest_settings
                limit = limit or (earlier.input.rows if earlier.input.limited else None)
        spool, requests = stack.enter_context(_read_input(args, defaults, limit))
        record = JobRecord(
            results_format=kind,
            input=InputSummary.of(args.input_prompts if args.prompt is None else "--prompt", spool),
            served_model=None,
            settings=requests.settings,
        )
        stack.enter_context(storage_errors(file))
        journal = ResultsJournal(file, FORMATS[kind](requests.settings, list(spool.columns)))
        stack.callback(journal.close)
        job = BatchJob(args, spool, requests, journal, record, earlier)
        if earlier:
            job.recover(earlier)
        yield job


def _results_file(args: Namespace) -> ResultsFile:
    inputs: dict[str, str | int] = {}
    if args.prompt is None:
        inputs["the input"] = 0 if args.input_prompts == STANDARD_INPUT else args.input_prompts
    if args.json_schema:
        inputs["the schema"] = args.json_schema
    default = "results.txt" if args.prompt is None else os.devnull
    return ResultsFile(args.results_file or default, inputs)


@contextmanager
def _read_input(
    args: Namespace, defaults: JobSettings, limit: int | None
) -> Iterator[tuple[Spool, RequestBuilder]]:
    path = args.input_prompts
    requests = RequestBuilder(read_settings(args, defaults), Path(os.path.abspath(path)).parent)
    if args.prompt is None:
        name = input_name(path)
        records = read_records(path, args.input_format, args.encoding, requests.check_columns, say)
    else:
        name, records = "--prompt", iter([Record(1, {"prompt": args.prompt})])
    with closing(Spool(records, limit)) as spool:
        if not (first := next(iter(spool), None)):
            raise JobError(f"{name} holds no prompts")
        if all(record.fault for record in spool):
            raise JobError(f"{name}: no row can be read; line {first.line}: {first.fault}")
        if missing := requests.check_columns(list(spool.columns)):
            raise JobError(f"{name}: {missing}")
        for omission in requests.omissions(list(spool.columns)):
            say(f"{name}: {omission}")
        yield spool, requests


@dataclass
class BatchJob:
    args: Namespace
    spool: Spool
    requests: RequestBuilder
    journal: ResultsJournal
    record: JobRecord  # of this run
    earlier: JobRecord | None  # of the run that this one continues

    def __post_init__(self) -> None:
        settings = self.record.settings
        total = self.spool.rows * settings.iterations * len(settings.adapters)
        self._stats = JobStats(total, due=total)

    def recover(self, earlier: JobRecord) -> None:
        """Check that this is the same job, mend its results, and count what is left."""
        args, journal, stats = self.args, self.journal, self._stats
        journal.check_exists()
        if args.resume:
            self.record.check_resumes(earlier, self.spool)
        else:
            self.record.check_retries(earlier, self.spool, journal)
        size = journal.file.size
        journal.recover()
        if (dropped := size - journal.file.size) > 0:
            say(f"Dropped {dropped:,} bytes after the last whole row of {journal.file.name}.")
        finished, failed = journal.count()
        redone = failed if args.retry_failed else 0
        stats.kept = finished - redone
        stats.due = redone + (stats.total - finished if args.resume else 0)
        say(f"{journal.file.name} has {rows(stats.kept)} to keep and {stats.due:,} to do.")

    async def run(self) -> bool:
        """Whether the job is complete, with no failed row."""
        args, settings, journal = self.args, self.record.settings, self.journal
        if not self._stats.due:
            journal.finish()
            return self._conclude()
        display = Display(args, settings, journal, self._stats)
        retry = Retry(max_wait=args.max_wait, batch_job=True)
        validator = AnswerValidator(settings.json_schema) if settings.json_schema else None
        concurrency = args.concurrency or CONCURRENCY_PER_ADDRESS * len((args.url or "").split(","))
        async with connect(args, settings, retry, display.retrying) as (client, status):
            self._begin(ServedModel(status.source, status.default_adapter) if status else None)
            large_pieces = status is not None and not args.streaming_mode
            runner = RowRunner(
                client,
                self.requests,
                validator,
                journal,
                display,
                large_pieces,
                not args.interactive,
            )
            workers = min(concurrency, self._stats.due)
            try:
                with display, ExitStack() as stack:
                    stack.callback(journal.finish)
                    await runner.run(self._due_rows(), workers, args.stream_timeout)
            finally:
                succeeded = self._conclude()
        return succeeded

    def _begin(self, model: ServedModel | None) -> None:
        self.record.served_model = model
        if self.earlier:
            self.record.continuing(self.earlier, self.args.resume).write(self.journal.file)
        else:
            self.journal.start(self.record.write)

    def _due_rows(self) -> Iterator[Row]:
        for row in expand(self.spool, self.record.settings):
            if not self.earlier:
                yield row
            elif saved := self.journal.saved(row):
                if saved.failed and self.args.retry_failed:
                    yield row
            elif self.args.resume:
                yield row

    def _conclude(self) -> bool:
        """Say where the results are, and what to do next."""
        file, total = self.journal.file, self._stats.total
        finished, failed = self.journal.count()
        if file.resumable:
            say(f"{file.name}: {finished:,} of {rows(total)} saved, {failed:,} failed.")
        if file.resumable and self.args.input_prompts != STANDARD_INPUT:
            if finished < total:
                say("To continue, repeat the job's command with --resume.")
            elif failed:
                say("To redo the failed rows, use --retry-failed, with new settings if need be.")
        return finished == total and not failed
