"""One run: read the rows, run them, write the results. What needs no server is checked first."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.formats import input_name
from triton_vllm_client.batch.reading.records import Note
from triton_vllm_client.batch.reading.spool import Spool
from triton_vllm_client.batch.rows import Row, expand
from triton_vllm_client.batch.running.answering import JobWeights, RowAnswerer
from triton_vllm_client.batch.running.batch_lines import BatchLineBuilder
from triton_vllm_client.batch.running.display import Display
from triton_vllm_client.batch.running.job_record import (
    InputSummary,
    JobRecord,
    ServedModel,
    earlier_record,
    recorded_format,
    refuse_unfinished_job,
)
from triton_vllm_client.batch.running.options import Connect, JobInput, JobOptions
from triton_vllm_client.batch.running.requests import RequestBuilder
from triton_vllm_client.batch.running.runner import concurrency_for
from triton_vllm_client.batch.running.schema import AnswerValidator
from triton_vllm_client.batch.running.stats import JobStats, rows
from triton_vllm_client.batch.scoring.expectations import Expectations
from triton_vllm_client.batch.scoring.report import Report, report_of
from triton_vllm_client.batch.screens import Screen
from triton_vllm_client.batch.settings import JobSettings, read_settings
from triton_vllm_client.batch.writing.columns import Columns
from triton_vllm_client.batch.writing.exports import EXPORTS
from triton_vllm_client.batch.writing.formats import FORMATS, format_of, row_format
from triton_vllm_client.batch.writing.journal import ResultsJournal, storage_errors
from triton_vllm_client.batch.writing.results_file import (
    NEW_SUFFIX,
    REPORT_SUFFIX,
    ResultsFile,
    written_whole,
)
from triton_vllm_client.batch.writing.table import ResultsTable
from triton_vllm_protocol.openai_batch import is_request


@contextmanager
def open_job(
    source: JobInput, given: Mapping[str, Any], options: JobOptions, screen: Screen
) -> Iterator["BatchJob"]:
    """`given` holds the fields of `JobSettings` that the user gave."""
    named = options.results_format
    recorded = recorded_format(options)
    kind = (named or recorded) if recorded else format_of(options.results_file, named)
    staged = kind not in FORMATS or (options.read_back and kind != "jsonl")
    with ExitStack() as stack:
        file = stack.enter_context(closing(ResultsFile(options.results_file, source.files, staged)))
        base, limit = None, options.limit
        earlier = earlier_record(source.name, options, file)
        if not (earlier or options.overwrite or options.resume):
            refuse_unfinished_job(file)
        if earlier and not options.resume:  # --retry-failed alone starts from what was recorded
            base = earlier.latest_settings
            limit = limit or (earlier.input.rows if earlier.input.limited else None)
        spool, requests = stack.enter_context(
            read_input(source, given, base, limit, lambda note: screen.say(options.reword(note)))
        )
        record = JobRecord(
            results_format=kind,
            input=InputSummary.of(source.name, spool),
            served_model=None,
            settings=requests.settings,
        )
        stack.enter_context(storage_errors(file))
        rendering = row_format("jsonl" if staged else kind, requests.settings, list(spool.columns))
        journal = stack.enter_context(closing(ResultsJournal(file, rendering)))
        job = BatchJob(source, options, screen, spool, requests, journal, record, earlier)
        if earlier:
            job.recover(earlier)
        yield job


@contextmanager
def read_input(
    source: JobInput,
    given: Mapping[str, Any],
    base: JobSettings | None,
    limit: int | None,
    note: Note,
) -> Iterator[tuple[Spool, RequestBuilder]]:
    name = input_name(source.name)
    requests = RequestBuilder(read_settings(given, base), source.folder)
    with closing(Spool(source.read(requests.check_columns), limit)) as spool:
        columns = list(spool.columns)
        if not (first := next(iter(spool), None)):
            raise JobError(f"{name} holds no prompts")
        if all(record.fault for record in spool):
            raise JobError(f"{name}: no row can be read; {first.place}: {first.fault}")
        if base and base.batch_lines:
            requests = BatchLineBuilder(requests.settings, source.folder)
        elif requests.check_columns(columns) and is_request(columns):
            lines = {"model": "", **given, "batch_lines": True}
            requests = BatchLineBuilder(read_settings(lines, None), source.folder)
        if missing := requests.check_columns(columns):
            raise JobError(f"{name}: {missing}")
        for remark in requests.remarks(columns, spool):
            note(f"{name}: {remark}")
        yield spool, requests


@dataclass
class BatchJob:
    source: JobInput
    options: JobOptions
    screen: Screen
    spool: Spool
    requests: RequestBuilder
    journal: ResultsJournal
    record: JobRecord  # of this run
    earlier: JobRecord | None  # of the run that this one continues

    def __post_init__(self) -> None:
        settings, file = self.record.settings, self.journal.file
        self.total = self.record.total
        self.has_begun = False  # this run has written to the results, or had no need to
        self.stats = JobStats(self.total, due=self.total)
        if file.staged or self.options.read_back:
            columns = Columns(settings, list(self.spool.columns))
            self.table = ResultsTable(file.path, columns, self.source.arrow_types)
        if file.staged:
            EXPORTS[self.record.results_format].check(self.total)
        if named := self.options.expected:
            if not file.resumable:
                raise JobError("--expected needs a --results-file that is an ordinary file")
            self._expectations = Expectations(named, settings, list(self.spool.columns))
            for remark in self._expectations.check(self.spool):
                self.screen.say(self.options.reword(remark))

    def recover(self, earlier: JobRecord) -> None:
        """Check that this is the same job, mend its results, and count what is left."""
        options, journal, stats = self.options, self.journal, self.stats
        journal.check_exists()
        if options.resume:
            self.record.check_resumes(earlier, self.spool)
        else:
            self.record.check_retries(earlier, self.spool, journal)
        flag = "--resume" if options.resume else "--retry-failed"
        self.record.check_files(earlier, self.spool, journal, self.requests, flag)
        size, name = journal.file.size, journal.file.name
        journal.recover()
        if (dropped := size - journal.file.size) > 0:
            self.screen.say(f"Dropped {dropped:,} bytes after the last whole row of {name}.")
        finished, failed = journal.count()
        redone = failed if options.retry_failed else 0
        stats.kept = finished - redone
        stats.due = redone + (stats.total - finished if options.resume else 0)
        self.screen.say(f"{name} has {rows(stats.kept)} to keep and {stats.due:,} to do.")

    async def run(self, connect: Connect) -> None:
        """Run the rows that are due."""
        options, settings, journal = self.options, self.record.settings, self.journal
        if not self.stats.due:
            self.has_begun = True
            return journal.finish()
        display = Display(options, settings, journal, self.stats, self.screen)
        validator = AnswerValidator(settings.json_schema) if settings.json_schema else None
        async with connect(settings.model, display.retrying) as client:
            status = await self.requests.check_server(client, self.spool)
            weights = self._begin(
                ServedModel(status.source, status.default_adapter) if status else None
            )
            large_pieces = status is not None and not options.streaming_mode
            answerer = RowAnswerer(
                client, self.requests, validator, journal, display, options, large_pieces, weights
            )
            concurrency = options.concurrency or concurrency_for(
                status.max_running if status else 0
            )
            with display, ExitStack() as stack:
                stack.callback(journal.finish)
                return await answerer.run(self._due_rows(), concurrency)

    def export(self) -> None:
        """Write a format that cannot be appended to, once every row is there."""
        if self.journal.file.staged and self.journal.count()[0] == self.total:
            export = EXPORTS[self.record.results_format]
            self.journal.publish(lambda file: export.write(file, self.table, self.screen.say))

    def score(self) -> Report | None:
        """From the saved results, so that it does not matter how many runs they took."""
        journal, settings = self.journal, self.record.settings
        if not self.options.expected or journal.count()[0] < self.total:
            return None

        def pairs(row: Row, body: bytes | None) -> Iterator[tuple[str, str, str]]:
            prompt = self.requests.text_of(row.record)
            answer = None if body is None else journal.format.answer_in(body, row, prompt)
            return self._expectations.pairs(row.record, answer)

        answers = map(pairs, expand(self.spool, settings), journal.bodies())
        report = report_of(zip(*[answers] * len(settings.adapters), strict=True), settings.adapters)
        path = journal.file.beside(REPORT_SUFFIX)
        with written_whole(path, journal.file.beside(NEW_SUFFIX)) as file:
            shutil.copymode(journal.file.path, file.name)  # it quotes answers
            file.write(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        return report

    def _begin(self, model: ServedModel | None) -> JobWeights:
        record, file = self.record, self.journal.file
        record.served_model = model
        if self.earlier:
            record = record.continuing(self.earlier, self.options.resume)
            file.beside(REPORT_SUFFIX).unlink(missing_ok=True)  # of rows that are about to change
            record.write(file)
        else:
            if not self.options.overwrite and (name := file.set_aside()):
                self.screen.say(
                    f"The earlier {file.name} is now {name}; --overwrite would replace it."
                )
            self.journal.start(record.write)
        self.has_begun = True
        # Failed rows may be retried on another model, and so on mended weights.
        run = record.retries[-1] if self.earlier and not self.options.resume else record
        return JobWeights(run.fingerprints, lambda: record.write(file) if file.resumable else None)

    def _due_rows(self) -> Iterator[Row]:
        options, journal = self.options, self.journal
        start = journal.first_due(options.retry_failed)
        for row in expand(self.spool, self.record.settings, start):
            if not self.earlier:
                yield row
            elif saved := journal.saved(row):
                if saved.failed and options.retry_failed:
                    yield row
            elif options.resume:
                yield row
