"""What the user is told about each row, and at the end."""

import sys
from argparse import Namespace
from typing import Final

from triton_vllm_client.batch.outcome import Outcome
from triton_vllm_client.batch.progress import LiveProgress, Progress, SilentProgress
from triton_vllm_client.batch.rows import Row
from triton_vllm_client.batch.settings import Settings
from triton_vllm_client.batch.tally import Tally
from triton_vllm_client.batch.terminal import is_interactive, one_line, say
from triton_vllm_client.batch.writing.formats import TextFormat, answer_texts
from triton_vllm_client.batch.writing.results import Results

_LISTED_FAILURES: Final = 10


class Report:
    def __init__(self, args: Namespace, settings: Settings, results: Results, tally: Tally) -> None:
        self._settings = settings
        self._tally = tally
        printed = results.file.standard_stream == 1
        self._one_question = args.prompt is not None
        self._shows_answer = self._one_question and not printed
        self._shows_results = args.verbose and not printed and not self._one_question
        self._summarises = args.verbose or not self._one_question
        # The text format has no place for a cause, so all of its causes are listed.
        self._lists_all = results.format_name == "text" or args.verbose
        one_text = tally.total == 1 and settings.sampling_parameters.get("n", 1) == 1
        live = self._shows_answer and args.streaming_mode and one_text and not settings.embed
        self.echo = self._echo if live else None
        self._echoed = False
        self.progress: Progress
        if self._one_question or results.file.is_terminal:
            self.progress = SilentProgress(tally)
        elif is_interactive(sys.stderr):
            self.progress = LiveProgress(tally, args.streaming_mode)
        else:
            self.progress = Progress(tally)

    def add(self, row: Row, outcome: Outcome) -> None:
        self._tally.add(outcome)
        if self._shows_answer:
            self._print_answer(row, outcome)
        elif self._shows_results:
            self.progress.print(TextFormat(self._settings).render(row, outcome).decode())
        if outcome.error:
            self._list_failure(row, outcome.error)

    def close(self) -> None:
        self.progress.close()
        if self._summarises and self._tally.done:
            say("\n".join(self._tally.summary()))

    def _echo(self, text: str, first: bool) -> None:
        if first and self._echoed:
            self.progress.print("\n")
            say("The answer broke off. Here it is again:")
        self._echoed = True
        self.progress.print(text)

    def _print_answer(self, row: Row, outcome: Outcome) -> None:
        if self.echo:
            self.progress.print("\n" if self._echoed else "")
        elif not outcome.error:
            label = f"[{row.adapter or 'base model'}]\n" if self._settings.compares else ""
            self.progress.print("".join(f"{label}{text}\n" for text in answer_texts(outcome)))

    def _list_failure(self, row: Row, error: str) -> None:
        if self._one_question:
            self.progress.say(f"llm-client: {one_line(error)}")
        elif self._lists_all or self._tally.failed <= _LISTED_FAILURES:
            adapter = f" on {row.adapter or 'the base model'}" if self._settings.compares else ""
            where = one_line(f"Row {row.id}", 60) + f" (line {row.record.line}){adapter}"
            self.progress.say(f"{where} failed: {one_line(error)}")
        elif self._tally.failed == _LISTED_FAILURES + 1:
            self.progress.say("More rows failed. Each has its cause under `error` in the results.")
