"""What the user is told while a job runs: its rows, its progress, and the SDK's retries."""

import time
from itertools import islice
from typing import Final

from triton_vllm_client import ResourceExhaustedError, RetryReport, Stream
from triton_vllm_client.batch.rows import Row, RowResult
from triton_vllm_client.batch.running.options import JobOptions
from triton_vllm_client.batch.running.stats import JobStats
from triton_vllm_client.batch.screens import Screen, one_line
from triton_vllm_client.batch.settings import JobSettings
from triton_vllm_client.batch.writing.formats import TextFormat, answer_texts
from triton_vllm_client.batch.writing.journal import ResultsJournal

_LISTED_FAILURES: Final = 10
_LIVE_ROWS: Final = 6


class Display:
    def __init__(
        self,
        options: JobOptions,
        settings: JobSettings,
        journal: ResultsJournal,
        stats: JobStats,
        screen: Screen,
    ) -> None:
        self.open_rows: dict[int, tuple[Row, Stream | None]] = {}  # by position, oldest first
        self._options = options
        self._settings = settings
        self._stats = stats
        self._one_prompt = options.one_prompt
        self._prints = journal.file.standard_stream != 1  # else the results are printed already
        self._shows_progress = not (self._one_prompt or journal.file.is_terminal)
        # The text format has no place for a cause, so all of its causes are listed.
        self._lists_all = isinstance(journal.format, TextFormat) or options.verbose
        n = settings.sampling_parameters.get("n", 1)
        one_text = self._one_prompt and stats.total == n == 1 and not settings.task.call
        self.echoes = one_text and self._prints and options.streaming_mode
        self._echoed = self._overloaded = self._told_of_overload = False
        self._isolated: set[str] = set()  # request ids
        self._outage_began: float | None = None
        self._screen = screen

    def __enter__(self) -> None:
        self._stats.started = self._shown_at = time.monotonic()
        if self._shows_progress:
            self._screen.open()

    def __exit__(self, *_: object) -> None:
        self._screen.close()
        if self._stats.done and (self._options.verbose or not self._one_prompt):
            self._screen.say(self._stats.summary())

    def tick(self) -> None:
        if not self._shows_progress or time.monotonic() - self._shown_at < self._screen.interval:
            return
        self._shown_at = time.monotonic()
        streams = [(row, stream) for row, stream in self.open_rows.values() if stream]
        trouble = "server overloaded" if self._overloaded else None
        figures = self._stats.progress(
            sum(stream.usage.completion_tokens for _, stream in streams),
            "waiting for the server" if self._outage_began else trouble,
        )
        live_text = (
            (f"{row.id} {row.adapter or ''}".strip(), stream.completion().text)
            for row, stream in islice(streams, _LIVE_ROWS if self._options.streaming_mode else 0)
        )
        self._screen.show_progress(self._stats.fraction, figures, live_text)

    def add(self, row: Row, result: RowResult, *, is_repeat: bool) -> None:
        self.open_rows.pop(row.position, None)
        self._stats.add(result, is_repeat=is_repeat)
        if self.echoes:
            self._screen.print("\n" * self._echoed)
        elif self._prints and self._one_prompt and not result.error:
            label = TextFormat(self._settings).label(row)
            self._screen.print("".join(f"{label}{text}\n" for text in answer_texts(result)))
        elif self._prints and self._options.verbose and not self._one_prompt:
            self._screen.print(TextFormat(self._settings).render(row, result).decode())
        if result.error:
            self._list_failure(row, one_line(result.error))

    def echo(self, text: str) -> None:
        self._echoed = True
        self._screen.print(text)

    def retrying(self, report: RetryReport) -> None:
        say, cause = self._screen.say, report.error.message
        if report.restarted and self._echoed:
            self._echoed = False
            self._screen.print("\n")
            say("The answer broke off. Here it is again:")
        if report.outage and not self._outage_began:
            self._outage_began = time.monotonic()
            say(f"The server is not serving ({cause}). Waiting up to {self._options.max_wait:g} s.")
        if isinstance(report.error, ResourceExhaustedError):
            if not self._told_of_overload:
                say(f"The server is overloaded ({cause}). Slowing down.")
            self._overloaded = self._told_of_overload = True
        if report.alone and report.request_id not in self._isolated:
            self._isolated.add(report.request_id)
            rows = (row for row, _ in self.open_rows.values())
            place = next(row.record.place for row in rows if str(row.number) == report.request_id)
            say(f"Trying the row on {place} alone: it was open in {report.crashes} crashes.")

    def server_answered(self) -> None:
        if began := self._outage_began:
            self._screen.say(f"The server is back after {time.monotonic() - began:.0f} s.")
        self._outage_began, self._overloaded = None, False

    def _list_failure(self, row: Row, error: str) -> None:
        if self._one_prompt:
            self._screen.say(f"llm-client: {error}")
        elif self._lists_all or self._stats.failed <= _LISTED_FAILURES:
            adapter = f" on {row.adapter or 'the base model'}" if self._settings.compares else ""
            where = one_line(f"Row {row.id}", 60) + f" ({row.record.place}){adapter}"
            self._screen.say(f"{where} failed: {error}")
        elif self._stats.failed == _LISTED_FAILURES + 1:
            self._screen.say("More rows failed. Each has its cause under `error` in the results.")
