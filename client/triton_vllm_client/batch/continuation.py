"""Whether `--resume` or `--retry-failed` may go on from what an earlier run left."""

from argparse import Namespace
from typing import Final

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.reading.spool import STANDARD_INPUT, Spool
from triton_vllm_client.batch.rows import expand
from triton_vllm_client.batch.settings import Settings, differences
from triton_vllm_client.batch.writing.ledger import Ledger
from triton_vllm_client.batch.writing.record import JobRecord, ServedModel, read_record
from triton_vllm_client.batch.writing.results_file import RECORD_SUFFIX, ResultsFile

_LAYOUT: Final = ("--iterations", "--offset", "--embed")
_AFRESH: Final = "name another --results-file, or drop {flag} to overwrite this one"


def earlier_record(args: Namespace, file: ResultsFile) -> JobRecord | None:
    """The record to go on from, or None to start."""
    if not (args.resume or args.retry_failed):
        return None
    flag = "--resume" if args.resume else "--retry-failed"
    if args.input_prompts == STANDARD_INPUT:
        raise JobError(f"standard input cannot be resumed; save it to a file to use {flag}")
    if not file.resumable:
        raise JobError(f"{flag} needs a --results-file that is an ordinary file")
    try:
        record = None if file.created else read_record(file.beside(RECORD_SUFFIX))
    except OSError as error:
        raise JobError(f"cannot read {file.name}{RECORD_SUFFIX}: {error.strerror}") from error
    if record is None and file.size:
        raise JobError(
            f"{flag}: {file.name} has no {RECORD_SUFFIX} file beside it; "
            + _AFRESH.format(flag=flag)
        )
    if record is None and not args.resume:
        raise JobError(f"--retry-failed: there are no results in {file.name} yet")
    if record and record.input.name == STANDARD_INPUT:
        raise JobError(f"{flag}: {file.name} came from standard input, which cannot be resumed")
    return record


def check_resume(record: JobRecord, settings: Settings, format_name: str, spool: Spool) -> None:
    changes = [*differences(record.settings, settings).values()]
    changes += _format_changes(record, format_name)
    before = record.input
    # Rows that `--limit` left out come after all the others, unless the input is gone over again.
    extends = before.limited and spool.rows > before.rows and settings.iterations == 1
    if spool.rows != before.rows and not extends:
        changes.append(_count_change(record, spool))
    elif spool.digest(before.rows) != before.sha256:
        changes.append(f"the input changed: its rows differ from those read from {before.name}")
    _refuse("--resume", changes)


def check_retry(
    record: JobRecord, settings: Settings, format_name: str, spool: Spool, ledger: Ledger
) -> None:
    """Settings may change, and failed rows may be mended. Every row must keep its place."""
    changed = differences(record.settings, settings)
    fixed = (*_LAYOUT, "--lora-name") if settings.compares or record.settings.compares else _LAYOUT
    changes = [changed[flag] for flag in fixed if flag in changed]
    changes += _format_changes(record, format_name)
    if spool.rows != record.input.rows:
        changes.append(_count_change(record, spool))
    _refuse("--retry-failed", changes)
    if spool.digest(spool.rows) != record.input.sha256:
        for row in expand(spool, settings):
            entry = ledger.entry(row.position)
            if entry and not entry.failed and entry.source != row.source_checksum:
                cause = f"the input changed on line {row.record.line}, whose row did not fail"
                _refuse("--retry-failed", [cause])


def check_model(record: JobRecord, now: ServedModel | None) -> None:
    before = record.served_model
    if before and now and before != now:
        _refuse("--resume", [f"the server's model was {before} and is now {now}"])


def _format_changes(record: JobRecord, format_name: str) -> list[str]:
    if record.results_format == format_name:
        return []
    return [f"--results-format was {record.results_format} and is now {format_name}"]


def _count_change(record: JobRecord, spool: Spool) -> str:
    what = "the input or --limit" if record.input.limited or spool.limited else "the input"
    return f"{what} changed: it had {record.input.rows:,} rows and now has {spool.rows:,}"


def _refuse(flag: str, changes: list[str]) -> None:
    if changes:
        listed = "".join(f"  {change}\n" for change in changes)
        remedy = "Undo the change, " + _AFRESH.format(flag=flag)
        raise JobError(f"{flag} refused, as this is not the same job:\n{listed}{remedy}.")
