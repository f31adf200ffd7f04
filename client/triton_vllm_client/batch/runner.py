"""The main loop: ask each row's question, judge the answer, and keep it."""

import asyncio
from collections.abc import Iterator
from typing import Final

from triton_vllm_client import DeadlineExceededError, TritonVLLMError
from triton_vllm_client.batch.asker import Asker
from triton_vllm_client.batch.errors import RowError
from triton_vllm_client.batch.outcome import Outcome
from triton_vllm_client.batch.recovery import Recovery
from triton_vllm_client.batch.report import Report
from triton_vllm_client.batch.rows import Questions, Row
from triton_vllm_client.batch.schema import AnswerChecker
from triton_vllm_client.batch.writing.results import Results

_TICK_SECONDS: Final = 0.05
_LONGEST_ERROR: Final = 2000


class Runner:
    def __init__(
        self,
        questions: Questions,
        checker: AnswerChecker | None,
        asker: Asker,
        recovery: Recovery,
        results: Results,
        report: Report,
    ) -> None:
        self._questions = questions
        self._checker = checker
        self._asker = asker
        self._recovery = recovery
        self._results = results
        self._report = report
        self._begun: dict[int, Row] = {}

    async def run(self, rows: Iterator[Row], workers: int, timeout: float | None) -> None:
        try:
            async with asyncio.timeout(timeout), asyncio.TaskGroup() as group:
                housekeeping = group.create_task(self._keep_house())
                await asyncio.wait([group.create_task(self._work(rows)) for _ in range(workers)])
                housekeeping.cancel()
        except TimeoutError:
            late = DeadlineExceededError(f"unfinished after --stream-timeout {timeout:g} s")
            await self._fail_the_rest(rows, str(late))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _work(self, rows: Iterator[Row]) -> None:
        for row in rows:
            self._begun[row.position] = row
            outcome = await self._answer(row)
            del self._begun[row.position]
            self._results.add(row, outcome)
            self._report.add(row, outcome)
            if outcome.error:
                await asyncio.sleep(0)  # a run of unreadable rows never waits by itself

    async def _answer(self, row: Row) -> Outcome:
        outcome = None
        try:
            question = self._questions.build(row)
            outcome = await self._recovery.persist(
                lambda: self._asker.ask(row, question), f"the row on line {row.record.line}"
            )
            if self._checker:
                answers = [self._checker.parse(c.text, c.finish_reason) for c in outcome.choices]
                outcome.answer = answers[0]
        except (RowError, TritonVLLMError) as error:
            outcome = outcome or Outcome(self._questions.text_of(row.record))
            outcome.error = str(error)[:_LONGEST_ERROR]
        return outcome

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._results.flush()
            self._report.progress.tick(self._asker.open, self._recovery.waiting_for)

    async def _fail_the_rest(self, rows: Iterator[Row], error: str) -> None:
        for unfinished in (self._begun.values(), rows):
            for row in unfinished:
                outcome = Outcome(self._questions.text_of(row.record), error)
                self._results.add(row, outcome)
                self._report.add(row, outcome)
                await asyncio.sleep(0)
