"""`RESULTS.job.json`: what job the results came from, and whether a new run is the same job."""

import os
import sqlite3
from pathlib import Path
from typing import Final, Self

import msgspec
from msgspec import Struct

from triton_vllm_client.batch.errors import JobError, RowError
from triton_vllm_client.batch.reading.formats import STANDARD_INPUT
from triton_vllm_client.batch.reading.spool import Spool
from triton_vllm_client.batch.rows import checksum_of, expand
from triton_vllm_client.batch.running.options import JobOptions
from triton_vllm_client.batch.running.requests import RequestBuilder
from triton_vllm_client.batch.settings import JobSettings, differences, flag_of
from triton_vllm_client.batch.tasks import TASKS
from triton_vllm_client.batch.writing.exports import EXPORTS
from triton_vllm_client.batch.writing.formats import FORMATS
from triton_vllm_client.batch.writing.journal import ResultsJournal, finished_rows
from triton_vllm_client.batch.writing.results_file import (
    RECORD_SUFFIX,
    ROWS_SUFFIX,
    ResultsFile,
    written_whole,
)

FORMAT_VERSION: Final = 1
_LAYOUT: Final = ("--iterations", "--offset", "--compare", "--results-format", *map(flag_of, TASKS))
_AFRESH: Final = "name another --results-file, or delete this one and its .job files"


class InputSummary(Struct, frozen=True):
    name: str
    rows: int
    limited: bool  # `--limit` may have left rows out
    sha256: str

    @classmethod
    def of(cls, path: str, spool: Spool) -> Self:
        name = os.fsencode(path).decode(errors="backslashreplace")
        return cls(name, spool.rows, spool.limited, spool.digest(spool.rows))


class ServedModel(Struct, frozen=True):
    source: str
    default_adapter: str | None

    def __str__(self) -> str:
        return self.source + (f" with {self.default_adapter}" if self.default_adapter else "")


class RetryRun(Struct, frozen=True):
    served_model: ServedModel | None
    settings: JobSettings
    fingerprints: dict[str, str] = {}


class JobRecord(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    results_format: str
    input: InputSummary
    served_model: ServedModel | None  # None where the server does not say
    settings: JobSettings
    fingerprints: dict[str, str] = {}  # of the weights that have answered, as in `Caller`
    retries: list[RetryRun] = []  # one for each `--retry-failed`

    @property
    def total(self) -> int:
        return self.input.rows * self.settings.iterations * len(self.settings.adapters)

    @property
    def latest_settings(self) -> JobSettings:
        return self.retries[-1].settings if self.retries else self.settings

    def check_resumes(self, earlier: Self, spool: Spool) -> None:
        changes, before = [*self._changes(earlier).values()], earlier.input
        # Rows that `--limit` left out come after all the others, unless the input is repeated.
        extends = before.limited and spool.rows > before.rows and self.settings.iterations == 1
        if spool.rows != before.rows and not extends:
            changes.append(self._count_change(before))
        elif before.sha256 != (spool.digest(before.rows) if extends else self.input.sha256):
            changes.append(f"the input changed: its rows differ from those read from {before.name}")
        _refuse("--resume", *changes)

    def check_retries(self, earlier: Self, spool: Spool, journal: ResultsJournal) -> None:
        """Settings may change, and failed rows may be mended. Every row must keep its place."""
        compares = self.settings.compares or earlier.settings.compares
        fixed = (*_LAYOUT, "--lora-name") if compares else _LAYOUT
        changes = [change for flag, change in self._changes(earlier).items() if flag in fixed]
        if spool.rows != earlier.input.rows:
            changes.append(self._count_change(earlier.input))
        _refuse("--retry-failed", *changes)
        if self.input.sha256 != earlier.input.sha256:
            for row in expand(spool, self.settings):
                saved = journal.saved(row)
                if saved and not saved.failed and saved.source != row.record.checksum:
                    cause = f"the input changed on {row.record.place}, whose row did not fail"
                    _refuse("--retry-failed", cause)

    def check_files(
        self,
        earlier: Self,
        spool: Spool,
        journal: ResultsJournal,
        requests: RequestBuilder,
        flag: str,
    ) -> None:
        """A finished row's pictures or sound must be those that it was answered for."""
        runs = (self.settings, earlier.settings, *(each.settings for each in earlier.retries))
        if len({(each.image_column, each.transcribe and each.template) for each in runs}) > 1:
            return  # its rows have not all read the same ones
        for row in (
            expand(spool, self.settings) if requests.names_files(list(spool.columns)) else ()
        ):
            if (saved := journal.saved(row)) and saved.files and not saved.failed:
                try:
                    is_same = checksum_of(requests.build(row).files) == saved.files
                except RowError:
                    continue  # it has gone, which takes nothing from its answer
                if not is_same:
                    _refuse(
                        flag, f"the input changed: {row.record.place} names a file that differs"
                    )

    def continuing(self, earlier: Self, resumes: bool) -> Self:
        """The record of the whole job, with this run in it."""
        before, now = earlier.served_model, self.served_model
        if resumes and before and now and before != now:
            _refuse("--resume", f"the server's model was {before} and is now {now}")
        retries = [*earlier.retries, *([] if resumes else [RetryRun(now, self.settings)])]
        return msgspec.structs.replace(earlier, input=self.input, retries=retries)

    def write(self, results: ResultsFile) -> None:
        path = results.beside(RECORD_SUFFIX)
        with written_whole(path, path.with_suffix(".new")) as file:
            file.write(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def _changes(self, earlier: Self) -> dict[str, str]:
        return differences(
            earlier.settings.by_flag() | {"--results-format": earlier.results_format},
            self.settings.by_flag() | {"--results-format": self.results_format},
        )

    def _count_change(self, before: InputSummary) -> str:
        what = "the input or --limit" if before.limited or self.input.limited else "the input"
        return f"{what} changed: it had {before.rows:,} rows and now has {self.input.rows:,}"


def recorded_format(options: JobOptions) -> str | None:
    """The format of the results to go on from. It says which file to lock, so it is read first."""
    path = os.path.realpath(options.results_file)
    exists = os.path.isfile(path) or os.path.isfile(path + ROWS_SUFFIX)
    if not (exists and (options.resume or options.retry_failed)):
        return None
    record = _read(Path(path + RECORD_SUFFIX), options.results_file)
    return record.results_format if record else None


def earlier_record(source: str, options: JobOptions, file: ResultsFile) -> JobRecord | None:
    """The record to go on from, or None to start."""
    if not (options.resume or options.retry_failed):
        return None
    flag = "--resume" if options.resume else "--retry-failed"
    if source == STANDARD_INPUT:
        raise JobError(f"standard input cannot be resumed; save it to a file to use {flag}")
    if not file.resumable:
        raise JobError(f"{flag} needs a --results-file that is an ordinary file")
    record = None if file.created else _read(file.beside(RECORD_SUFFIX), file.name)
    if record is None and (file.size or file.is_published):
        lost = ROWS_SUFFIX if file.beside(RECORD_SUFFIX).exists() else RECORD_SUFFIX
        raise JobError(f"{flag}: {file.name} has no {lost} file beside it; {_AFRESH}")
    if record is None and not options.resume:
        raise JobError(f"--retry-failed: there are no results in {file.name} yet")
    if record and record.input.name == STANDARD_INPUT:
        raise JobError(f"{flag}: {file.name} came from standard input, which cannot be resumed")
    return record


def refuse_unfinished_job(file: ResultsFile) -> None:
    """Before a new job takes its place. What cannot be resumed is only set aside."""
    others = {file.target, file.beside(ROWS_SUFFIX)} - {file.path}
    if not file.resumable or (file.created and not any(map(Path.exists, others))):
        return  # a record without its results is of no use
    try:
        record = _read(file.beside(RECORD_SUFFIX), file.name)
        finished = finished_rows(file) if record else 0
    except (JobError, sqlite3.Error):
        return
    if record and finished < record.total and record.input.name != STANDARD_INPUT:
        raise JobError(
            f"{file.name} is an unfinished job, with {finished:,} of {record.total:,} rows; "
            "go on with --resume, or discard it with --overwrite"
        )


class _FormatVersion(Struct):
    format_version: int


def _read(path: Path, results_name: str) -> JobRecord | None:
    name = results_name + RECORD_SUFFIX
    try:
        data = path.read_bytes()
        version = msgspec.json.decode(data, type=_FormatVersion).format_version
        if version != FORMAT_VERSION:
            raise JobError(
                f"{name} has format version {version}, and this llm-client reads "
                f"{FORMAT_VERSION}; continue with the release that wrote it"
            )
        record = msgspec.json.decode(data, type=JobRecord)
        if record.results_format not in FORMATS.keys() | EXPORTS.keys():
            raise JobError(f"{name} names a results format that this llm-client cannot write")
        return record
    except FileNotFoundError:
        return None
    except OSError as error:
        raise JobError(f"cannot read {name}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise JobError(f"{name} is damaged ({error}); the job cannot be continued") from error


def _refuse(flag: str, *changes: str) -> None:
    if changes:
        listed = "".join(f"  {change}\n" for change in changes)
        remedy = f"Undo the change, {_AFRESH}."
        raise JobError(f"{flag} refused, as this is not the same job:\n{listed}{remedy}")
