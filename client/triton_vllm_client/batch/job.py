"""One run from end to end. Whatever can be checked without a server is checked first."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Final

from triton_vllm_client import Client, ModelStatus
from triton_vllm_client.batch import continuation
from triton_vllm_client.batch.asker import Asker
from triton_vllm_client.batch.dry_run import DryRun
from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.flags import CONCURRENCY_PER_ADDRESS
from triton_vllm_client.batch.reading.records import Record
from triton_vllm_client.batch.reading.spool import STANDARD_INPUT, Source, Spool
from triton_vllm_client.batch.recovery import Recovery
from triton_vllm_client.batch.report import Report
from triton_vllm_client.batch.rows import Questions, Row, count_rows, expand
from triton_vllm_client.batch.runner import Runner
from triton_vllm_client.batch.schema import AnswerChecker
from triton_vllm_client.batch.server import connect
from triton_vllm_client.batch.settings import Settings, read_settings
from triton_vllm_client.batch.tally import Tally, rows
from triton_vllm_client.batch.terminal import say
from triton_vllm_client.batch.writing.formats import format_of, make_format
from triton_vllm_client.batch.writing.record import Input, JobRecord, Retried, ServedModel
from triton_vllm_client.batch.writing.results import Results
from triton_vllm_client.batch.writing.results_file import ResultsFile

_DEFAULT_RESULTS: Final = "results.txt"


@contextmanager
def open_job(args: Namespace) -> Iterator["Job | DryRun"]:
    with ExitStack() as stack:
        file = None if args.dry_run else stack.enter_context(closing(_results_file(args)))
        earlier = continuation.earlier_record(args, file) if file else None
        if earlier:
            kind = args.results_format or earlier.results_format
        else:
            kind = format_of(args.results_file or _DEFAULT_RESULTS, args.results_format)
        inherited = earlier if args.retry_failed and not args.resume else None
        settings = read_settings(args, inherited.latest_settings if inherited else Settings())
        questions = Questions(settings, Path(os.path.abspath(args.input_prompts)).parent)
        limit = inherited.input.rows if inherited and inherited.input.limited else None
        spool = stack.enter_context(closing(_read_input(args, questions, args.limit or limit)))
        if file is None:
            yield DryRun(args, settings, spool, questions)
            return
        results = Results(file, kind, make_format(kind, settings, spool.columns))
        stack.enter_context(closing(results))
        yield Job(args, settings, spool, questions, results, earlier)


def _results_file(args: Namespace) -> ResultsFile:
    inputs: dict[str, str | int] = {}
    if args.prompt is None:
        inputs["the input"] = 0 if args.input_prompts == STANDARD_INPUT else args.input_prompts
    if args.json_schema:
        inputs["the schema"] = args.json_schema
    default = _DEFAULT_RESULTS if args.prompt is None else os.devnull
    return ResultsFile(args.results_file or default, inputs)


def _read_input(args: Namespace, questions: Questions, limit: int | None) -> Spool:
    source = Source(args.input_prompts, args.input_format, args.encoding)
    if args.prompt is None:
        name, spool = source.name, Spool(source.records(questions.why_unfit, say), limit)
    else:
        name, spool = "--prompt", Spool(iter([Record(1, {"prompt": args.prompt})]), limit)
    if not spool.rows:
        raise JobError(f"{name} holds no prompts")
    if all(record.fault for record in spool):
        first = next(iter(spool))
        raise JobError(f"{name}: no row can be read; line {first.line}: {first.fault}")
    if lack := questions.why_unfit(list(spool.columns)):
        raise JobError(f"{name}: {lack}")
    for omission in questions.omissions(list(spool.columns)):
        say(f"{name}: {omission}")
    return spool


class Job:
    def __init__(
        self,
        args: Namespace,
        settings: Settings,
        spool: Spool,
        questions: Questions,
        results: Results,
        earlier: JobRecord | None,
    ) -> None:
        self._args = args
        self._settings = settings
        self._spool = spool
        self._questions = questions
        self._results = results
        self._earlier = earlier
        self._total = count_rows(spool, settings)
        self._kept, self._due = 0, self._total
        if earlier:
            self._take_up(earlier)

    async def run(self) -> bool:
        """Whether the job is complete, with no failed row."""
        if not self._due:
            self._results.finish()
            return self._conclude()
        async with connect(self._args, self._settings) as (client, status):
            self._begin(status)
            try:
                await self._answer_rows(client, status)
            finally:
                succeeded = self._conclude()
        return succeeded

    def _take_up(self, earlier: JobRecord) -> None:
        args, results = self._args, self._results
        ledger = results.inspect()
        job = (earlier, self._settings, results.format_name, self._spool)
        if args.resume:
            continuation.check_resume(*job)
        else:
            continuation.check_retry(*job, ledger)
        size = results.file.size
        results.take_up()
        if (dropped := size - results.file.size) > 0:
            say(f"Dropped {dropped:,} bytes after the last whole row of {results.file.name}.")
        finished, failed = ledger.count()
        redone = failed if args.retry_failed else 0
        self._kept = finished - redone
        self._due = redone + (self._total - finished if args.resume else 0)
        say(f"{results.file.name} has {rows(self._kept)} to keep and {self._due:,} to do.")

    def _begin(self, status: ModelStatus | None) -> None:
        args, spool, earlier = self._args, self._spool, self._earlier
        served = ServedModel(status.source, status.default_adapter) if status else None
        record = JobRecord(
            results_format=self._results.format_name,
            input=Input(
                name=_utf8(args.input_prompts) if args.prompt is None else "--prompt",
                rows=spool.rows,
                limited=spool.limited,
                sha256=spool.digest(spool.rows),
            ),
            served_model=earlier.served_model if earlier else served,
            settings=earlier.settings if earlier else self._settings,
            retries=earlier.retries if earlier else [],
        )
        if not earlier:
            self._results.start(record)
            return
        if args.resume:
            continuation.check_model(earlier, served)
        else:
            record.retries.append(Retried(served_model=served, settings=self._settings))
        self._results.note(record)

    async def _answer_rows(self, client: Client, status: ModelStatus | None) -> None:
        args, settings = self._args, self._settings
        addresses = (args.url or "").count(",") + 1
        workers = min(args.concurrency or CONCURRENCY_PER_ADDRESS * addresses, self._due)
        checker = AnswerChecker(settings.json_schema) if settings.json_schema else None
        piecemeal = status is not None and not args.streaming_mode
        tally = Tally(self._total, self._kept, self._due)
        with closing(Report(args, settings, self._results, tally)) as report:
            asker = Asker(client, embed=settings.embed, piecemeal=piecemeal, echo=report.echo)
            recovery = Recovery(client, workers, args.max_wait, report.progress.say)
            runner = Runner(self._questions, checker, asker, recovery, self._results, report)
            try:
                await runner.run(self._due_rows(), workers, args.stream_timeout)
            finally:
                self._results.finish()

    def _due_rows(self) -> Iterator[Row]:
        ledger = self._results.ledger if self._earlier else None
        for row in expand(self._spool, self._settings):
            entry = ledger and ledger.entry(row.position)
            if entry:
                if entry.failed and self._args.retry_failed:
                    yield row
            elif self._args.resume or not self._earlier:
                yield row

    def _conclude(self) -> bool:
        """Say where the results are, and what to do next."""
        file = self._results.file
        finished, failed = self._results.count()
        if file.resumable:
            say(f"{file.name}: {finished:,} of {rows(self._total)} saved, {failed:,} failed.")
        if file.resumable and self._args.input_prompts != STANDARD_INPUT:
            if finished < self._total:
                say("To continue, repeat the job's command with --resume.")
            elif failed:
                say("To redo the failed rows, use --retry-failed, with new settings if need be.")
        return finished == self._total and not failed


def _utf8(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
