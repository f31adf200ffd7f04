"""Sends a job's rows, checks their answers, and saves them."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Final

from triton_vllm_client import (
    Client,
    DeadlineExceededError,
    InvalidArgumentError,
    PermissionDeniedError,
    Reason,
    TritonVLLMError,
)
from triton_vllm_client._request import Caller
from triton_vllm_client.batch.errors import JobError, RowError
from triton_vllm_client.batch.rows import Row, RowResult, checksum_of
from triton_vllm_client.batch.running.display import Display
from triton_vllm_client.batch.running.options import JobOptions
from triton_vllm_client.batch.running.ordering import WINDOW_ROWS, in_order
from triton_vllm_client.batch.running.requests import RequestBuilder
from triton_vllm_client.batch.running.runner import is_servers_fault, run_rows
from triton_vllm_client.batch.running.schema import AnswerValidator
from triton_vllm_client.batch.tasks import HttpRowError, RowRequest
from triton_vllm_client.batch.writing.journal import ResultsJournal

_SAVE_SECONDS: Final = 0.05
_LONGEST_ERROR: Final = 2000
# Without `-s`, text still comes in a few large pieces. That costs next to nothing, and gives the
# first token's time and a live token rate.
_LARGE_PIECES: Final = {"stream_interval": 16}


class JobWeights:
    """Holds all rows to the weights that answered the first, over every run of the job."""

    def __init__(self, fingerprints: dict[str, str], write_record: Callable[[], None]) -> None:
        """`fingerprints` are the record's own."""
        self.caller = Caller(f"job-{secrets.token_hex(6)}", fingerprints=fingerprints)
        self._fingerprints, self._write_record = fingerprints, write_record
        self._recorded = len(fingerprints)

    def record(self) -> None:
        """Before a row is saved."""
        if len(self._fingerprints) > self._recorded:
            self._recorded = len(self._fingerprints)
            self._write_record()


@dataclass
class RowAnswerer:
    client: Client
    requests: RequestBuilder
    validator: AnswerValidator | None
    journal: ResultsJournal
    display: Display
    options: JobOptions
    large_pieces: bool
    weights: JobWeights

    async def run(self, rows: Iterator[Row], concurrency: int) -> None:
        options, open_rows = self.options, self.display.open_rows

        # A pipe's rows that wait for their turn are lost with the process.
        ahead = WINDOW_ROWS if self.journal.file.resumable else concurrency
        requests = in_order(rows, self.requests.likeness, ahead)
        unanswered: dict[int, list[Row]] = {}

        async def opened() -> AsyncIterator[list[Row]]:
            for alike in requests:
                open_rows[alike[0].position] = alike[0], None
                unanswered[alike[0].position] = alike
                yield alike

        async def answer(alike: list[Row]) -> None:
            result = await self._answer(first := alike[0])
            for row in unanswered.pop(first.position):
                row.files_checksum = first.files_checksum
                self._add(row, result, is_repeat=row is not first)

        try:
            async with asyncio.timeout(timeout := options.stream_timeout):
                await run_rows(opened(), answer, self._save, concurrency, _SAVE_SECONDS)
        except TimeoutError:
            late = DeadlineExceededError(f"unfinished after --stream-timeout {timeout:g} s")
            for row in chain.from_iterable(chain(unanswered.values(), requests)):
                self._add(row, self._failed(row, None, late))
                await asyncio.sleep(0)  # for Ctrl-C

    async def _save(self) -> bool:
        self.journal.flush()
        self.display.tick()
        return True

    def _add(self, row: Row, result: RowResult, *, is_repeat: bool = False) -> None:
        self.weights.record()
        self.journal.add(row, result)
        self.display.add(row, result, is_repeat=is_repeat)

    async def _answer(self, row: Row) -> RowResult:
        result = None
        try:
            row.files_checksum = checksum_of((request := self.requests.build(row)).files)
            result = await self._send(row, request)
            if self.validator:
                result.answer, *_ = map(self.validator.parse, result.choices)
        except (RowError, TritonVLLMError) as error:
            result = self._failed(row, result, error)
        return result

    def _failed(
        self, row: Row, result: RowResult | None, error: RowError | TritonVLLMError
    ) -> RowResult:
        result = result or RowResult(self.requests.text_of(row.record))
        result.error = self.options.reword(str(error)[:_LONGEST_ERROR])
        result.error_code = error.code
        if isinstance(error, HttpRowError):
            result.outputs = error.outputs
        return result

    async def _send(self, row: Row, request: RowRequest) -> RowResult:
        """Raise `JobError` if the server is at fault, and another error if the row is."""
        call = self.requests.task.call
        labels = {"request_id": str(row.number), "background": not self.options.interactive}
        options: dict[str, Any] = {"lora": request.adapter, "caller": self.weights.caller, **labels}
        result = RowResult(request.text, is_reply=not isinstance(request.prompt, str))
        started = time.perf_counter()
        try:
            if call:
                options |= request.parameters
                result.outputs, result.usage = await call(self.client, request, **options)
            else:
                await self._generate(row, request, result, options)
        except TritonVLLMError as error:
            if is_servers_fault(error):
                raise JobError(_why_it_stops(error)) from error
            if error.reason == Reason.KEEPS_CRASHING:
                raise RowError(f"this row keeps killing the engine, even alone: {error}") from error
            if isinstance(error, InvalidArgumentError) and request.files and not call:
                hint = "a picture needs --chat and a vision model; --image-column '' sends none"
                raise InvalidArgumentError(f"{error.message} ({hint})") from error
            raise
        result.total_seconds = time.perf_counter() - started
        self.display.server_answered()
        return result

    async def _generate(
        self, row: Row, request: RowRequest, result: RowResult, options: dict[str, Any]
    ) -> None:
        sampling, started = request.parameters, time.perf_counter()
        if self.large_pieces and not sampling.get("use_beam_search"):  # beams come whole
            sampling = _LARGE_PIECES | sampling
        if request.tools:  # its calls stay in the text, as the model writes them
            options |= {"tools": request.tools, "tool_choice": "none"}
        async with self.client.stream(
            request.prompt, images=request.files, sampling=sampling, **options
        ) as stream:
            self.display.open_rows[row.position] = row, stream
            async for chunk in stream:  # runs for every token of the job: keep it bare
                if result.first_token_seconds is None:
                    result.first_token_seconds = time.perf_counter() - started
                    self.display.server_answered()
                if self.display.echoes:
                    self.display.echo(chunk.text)
        whole = stream.completion()
        result.choices, result.usage = whole.choices, whole.usage
        result.prompt_logprobs = whole.prompt_logprobs


def _why_it_stops(error: TritonVLLMError) -> str:
    if isinstance(error, PermissionDeniedError):
        return f"the server refused the credentials: {error.message}"
    if error.reason == Reason.OTHER_WEIGHTS:
        remedy = "Serve the earlier ones to go on with --resume, or name another --results-file"
        return f"this is no longer the same job: {error.message}. {remedy}"
    waited = error.reason != Reason.LOAD_FAILED
    return "gave up on the server (see --max-wait): " * waited + error.message
