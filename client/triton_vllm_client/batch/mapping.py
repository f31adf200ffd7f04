"""`Client.map`: the job that `llm-client` runs, on rows in memory."""

import asyncio
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, TypeVar

from triton_vllm_client.batch.errors import JobError
from triton_vllm_client.batch.frames import MapRows, rows_of
from triton_vllm_client.batch.previews.dry_run import DryRunner
from triton_vllm_client.batch.previews.estimate import estimate
from triton_vllm_client.batch.running.job import BatchJob, open_job, read_input
from triton_vllm_client.batch.running.options import Connect, JobInput, JobOptions
from triton_vllm_client.batch.running.schema import check_schema, read_schema
from triton_vllm_client.batch.scoring.report import Report
from triton_vllm_client.batch.scoring.text import report_text
from triton_vllm_client.batch.screens import (
    LiveScreen,
    NotebookScreen,
    Screen,
    in_a_notebook,
    is_interactive,
    printable,
)
from triton_vllm_client.batch.settings import JobSettings, read_settings
from triton_vllm_client.batch.tasks import TASKS
from triton_vllm_client.batch.writing.columns import Columns
from triton_vllm_protocol.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    TritonVLLMError,
    UnavailableError,
)
from triton_vllm_protocol.values import integer, one_of, refusal

_T = TypeVar("_T")
_TASK_NAMES: Final = [name for name, task in TASKS.items() if task.needs and name != "labels"]
_SAME_NAME: Final = ("template", "chat", "system", "json_schema", "image_column", "model")
_ARGUMENTS: Final = {
    **{name: name for name in (*_SAME_NAME, "results_file", "retry_failed", "max_tokens")},
    **{name: name for name in ("labels", "expected", "compare")},
    **{name: f"task={name!r}" for name in _TASK_NAMES},
    "lora_name": "lora",
    "sampling_parameters": "sampling",
    "max_wait": "Retry.max_wait",
    "resume": "resuming",
}
_LOG: Final = logging.getLogger("triton_vllm_client")


@dataclass(frozen=True)
class MapCall:
    """The arguments of `map`, not yet checked."""

    task: str
    settings: dict[str, Any]  # by the fields of `JobSettings`; None where not given
    results_file: str | os.PathLike[str] | None
    retry_failed: bool
    concurrency: int | None
    background: bool
    progress: bool
    max_wait: float
    expected: Sequence[str]
    on_report: Callable[[Report], object] | None

    async def run(self, given_rows: Any, connect: Connect) -> Any:
        try:
            rows, given = rows_of(given_rows), self._given_settings()
            if not len(rows):  # as a partition may be
                layout = Columns(read_settings(given, None), rows.columns)
                return rows.joined(layout, {name: [] for name in layout.own})
            with ExitStack() as stack:
                source = JobInput("rows", lambda _: rows.records())
                opening = open_job(source, given, self._options(stack), self._screen())
                job = await _in_a_thread(lambda: stack.enter_context(opening))
                await job.run(connect)
                answered = await _in_a_thread(lambda: _collect(job, rows))
                if report := await _in_a_thread(job.score):
                    job.screen.say(report_text(report))
                    if self.on_report:
                        self.on_report(report)
                return answered
        except JobError as error:
            raise _as_sdk_error(error) from error

    async def preview(self, given_rows: Any, connect: Connect, *, only_counts: bool) -> Any:
        try:
            rows, given, screen = rows_of(given_rows), self._given_settings(), self._screen()
            source = JobInput("rows", lambda _: rows.records())
            with ExitStack() as stack:
                reading = read_input(source, given, None, None, lambda n: screen.say(_reword(n)))
                spool, requests = await _in_a_thread(lambda: stack.enter_context(reading))
                if only_counts:
                    await (runner := DryRunner(spool, requests, screen.say, False)).run(connect)
                    return runner.totals
                options = self._options(stack)
                return await estimate(source, given, options, spool, requests.settings, connect)
        except JobError as error:
            raise _as_sdk_error(error) from error

    def _given_settings(self) -> dict[str, Any]:
        given = {name: value for name, value in self.settings.items() if value is not None}
        if (task := one_of(*_TASK_NAMES)("task", self.task)) in JobSettings.__struct_fields__:
            given[task] = True
        if isinstance(schema := given.get("json_schema"), str | os.PathLike):
            given["json_schema"] = read_schema(os.fspath(schema))
        elif schema is not None:
            is_pydantic = hasattr(schema, "model_json_schema")
            given["json_schema"] = check_schema(
                schema.model_json_schema() if is_pydantic else schema
            )
        return given

    def _options(self, stack: ExitStack) -> JobOptions:
        if (path := self.results_file) is None:
            if self.retry_failed:
                raise JobError("retry_failed needs the results_file of an earlier call")
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "results.jsonl")
        kinds = (".jsonl", ".ndjson", ".csv", ".parquet", ".xlsx")
        if not (isinstance(path, str | os.PathLike) and os.fspath(path).lower().endswith(kinds)):
            raise refusal(
                "results_file", "a path that ends in .jsonl, .csv, .parquet or .xlsx", path
            )
        if (concurrency := self.concurrency) is not None:
            concurrency = integer(1, 65_536)("concurrency", concurrency)
        return JobOptions(
            results_file=os.path.expanduser(path),
            concurrency=concurrency,
            max_wait=self.max_wait,
            resume=not self.retry_failed,
            retry_failed=self.retry_failed,
            interactive=not self.background,
            expected=self.expected,
            read_back=True,
            reword=_reword,
        )

    def _screen(self) -> Screen:
        if self.progress and in_a_notebook():
            return NotebookScreen()
        on_a_terminal = self.progress and sys.stderr and is_interactive(sys.stderr)
        return LiveScreen() if on_a_terminal else _LogScreen()


class _LogScreen(Screen):
    def say(self, text: str) -> None:
        _LOG.info("%s", printable(text))

    def show_progress(self, done: float, figures: str, texts: Iterable[tuple[str, str]]) -> None:
        self.say(figures)


def _collect(job: BatchJob, rows: MapRows) -> Any:
    if job.journal.count()[0] < job.total:
        raise JobError("the job is unfinished; repeat its first call, without retry_failed")
    job.export()
    own: dict[str, list[Any]] = {name: [] for name in job.table.columns.own}
    for batch in job.table.batches():
        for column, values in zip(own.values(), zip(*batch, strict=True), strict=False):
            column += values
    return rows.repeated(len(job.record.settings.adapters)).joined(job.table.columns, own)


async def _in_a_thread(work: Callable[[], _T]) -> _T:
    """Files are read and written off the caller's loop, and not closed while that goes on."""
    running = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(asyncio.shield(running), return_exceptions=True)
        raise


def _reword(text: str) -> str:
    return re.sub(r"--([a-z-]+)", lambda m: _ARGUMENTS.get(m[1].replace("-", "_"), m[0]), text)


def _as_sdk_error(error: JobError) -> TritonVLLMError:
    message, cause = _reword(str(error)), error.__cause__
    if isinstance(cause, TritonVLLMError):
        return cause.copy(message)
    if isinstance(cause, TimeoutError):
        return UnavailableError(message)
    kind = FailedPreconditionError if isinstance(cause, OSError) else InvalidArgumentError
    return kind(message)
