"""One call, through all its attempts. It carries out what the failure policy decides."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from functools import partial

from triton_vllm_client._policy import Attempts, Wait
from triton_vllm_client._replicas.pool import Pool
from triton_vllm_client._replicas.replica import Replica
from triton_vllm_client._request import PreparedRequest
from triton_vllm_client._transport.base import Link
from triton_vllm_protocol.answers import Answer, reply_size
from triton_vllm_protocol.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    RequestCancelledError,
    TritonVLLMError,
)
from triton_vllm_protocol.events import Output, Used
from triton_vllm_protocol.requests import Generate
from triton_vllm_protocol.wire.failures import coded


class Call:
    """A link pushes events in and never waits; one consumer takes them out. It needs no task."""

    def __init__(self, pool: Pool, request: PreparedRequest) -> None:
        self.request = request
        self.answer = Answer()  # all that has come, read or not
        self.events: deque[Output] = deque()  # of a stream, those that have not been read
        self.size = 0  # of a whole answer, by `reply_size`
        self.ended = False
        self.delivered = False  # set by the consumer once the caller has seen part of the answer
        self.shortcut: Callable[[Output], bool] | None = None  # takes an event, or leaves it
        self.on_restart: Callable[[], None] | None = None  # without it, no stream is repeated
        self.deadline: float | None = None
        self._pool = pool
        self._is_stream = True
        self._handed_over = self._used = self._reported = (0, 0)  # prompt and completion tokens
        self._furthest = 0
        self._attempts = Attempts(pool.policy, request.label, request.has_fallback)
        self._attempt: tuple[Replica, Link, int] | None = None
        self._reader: asyncio.Future[None] | None = None
        self._deadline_timer: asyncio.TimerHandle | None = None
        self._retry_timer: asyncio.TimerHandle | None = None
        self._error: TritonVLLMError | None = None

    def start(self) -> None:
        if (timeout := self.request.timeout) is not None:
            if timeout == 0:
                return self._expire()
            self.deadline = self._pool.loop.time() + timeout
            self._deadline_timer = self._pool.loop.call_at(self.deadline, self._expire)
        return self._advance()

    def next_event(self) -> asyncio.Future[None]:
        """Resolves at the next event, or at the end."""
        if self._reader is not None and not self._reader.done():
            raise RuntimeError("another task is already reading this stream")
        self._reader = reader = self._pool.loop.create_future()
        return reader

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error.copy()

    async def run(self) -> Answer:
        """For a caller who wants only the whole answer."""
        self._is_stream = False
        try:
            self.start()
            while not self.ended:
                await self.next_event()
        finally:
            self.abort()
        self.raise_if_failed()
        return self.answer

    def abort(self) -> None:
        if not self.ended and not self._pool.loop.is_closed():
            self.drop(RequestCancelledError("the request was aborted"))

    def drop(self, error: TritonVLLMError) -> None:
        self.events.clear()
        self._end(error)

    def abort_soon(self) -> None:
        """For the garbage collector, which may run on any thread and between any two lines."""
        if not self._pool.loop.is_closed():
            self._pool.loop.call_soon_threadsafe(self.abort)

    def accept(self, fingerprint: str) -> None:
        if refusal := self.request.accept(fingerprint):
            assert self._attempt is not None
            (_, link, number), self._attempt = self._attempt, None
            link.abort(number)
            self._conclude(refusal)

    def receive(self, event: Output) -> None:
        """Runs once a token."""
        if not self.answer.add(event):
            return
        if not self._is_stream:
            self.size += reply_size(event)
        elif self.events or not (self.shortcut and self.shortcut(event)):
            self.events.append(event)
            if (reader := self._reader) is not None:
                self._reader = None
                if not reader.done():
                    reader.set_result(None)

    def settle(self, used: Used) -> None:
        """The server's count is exact, but an attempt that breaks off has none."""
        prompt, completion = self._handed_over
        self._used = (prompt + used.prompt_tokens, completion + used.completion_tokens)
        if self.ended:
            self._report_usage()

    def finish(self, error: TritonVLLMError | None) -> None:
        attempt, self._attempt = self._attempt, None
        if error is None or attempt is None or not error.retryable:
            return self._conclude(error)
        replica, link, _ = attempt
        replica.report(error)
        if self._is_whole():
            return self._end(None)
        answer, request = self.answer, self.request.payload
        progressed = answer.completion_tokens > self._furthest
        self._furthest = max(answer.completion_tokens, self._furthest)
        if verdict := self._attempts.failed(
            replica, error, resuming=self.delivered, progressed=progressed
        ):
            return self._end(verdict)
        may_go_on = self.delivered and link.has_carrier and self._pool.policy.retry.continue_streams
        is_one_text = isinstance(request, Generate) and not request.sampling.get("use_beam_search")
        if may_go_on and is_one_text:
            points = [answer.choices[index].resume_point() for index in range(request.sequences)]
            self.request.resume_from(points, error)
            self._handed_over = (answer.prompt_tokens, answer.completion_tokens)
            return self._advance()
        return self._start_over(error)

    def _start_over(self, error: TritonVLLMError) -> None:
        if self.delivered and not (self.on_restart and self._attempts.may_start_over()):
            return self._end(error)
        self.delivered = False
        self.events.clear()
        self.request.start_over()
        self.answer.clear()
        self.size = 0
        self._handed_over = self._used = (0, 0)  # what the caller will not get is not counted
        if self.on_restart:
            self.on_restart()
        return self._advance()

    def _conclude(self, error: TritonVLLMError | None) -> None:
        # The request itself was taken before, so what is invalid is its resume: too large, say.
        refusals = (FailedPreconditionError, InvalidArgumentError)
        if isinstance(error, refusals) and (broke := self.request.broken_by):
            cause = f"the stream cannot go on: {error.message}"
            return self._start_over(broke.copy(f"{broke.message} ({cause})"))
        return self._end(error)

    def _advance(self) -> None:
        """Send the request, wait, or give up."""
        if self._retry_timer is not None:
            self._retry_timer.cancel()
        try:
            choose = partial(self._pool.group(self.request.model).choose, self.request)
            step: Replica | Wait | TritonVLLMError = self._attempts.next_step(choose)
            if isinstance(step, Replica):
                self._pool.waiting.pop(self._advance, None)
                self._attempt = (step, *step.submit(self))
        except Exception as error:  # whatever it is, other calls may be waiting their turn here
            step = coded(error)
        if isinstance(step, Wait):
            self._pool.waiting[self._advance] = None
            if step.seconds < math.inf:
                self._retry_timer = self._pool.loop.call_later(step.seconds, self._advance)
        elif isinstance(step, TritonVLLMError):
            self._conclude(step)

    def _expire(self) -> None:
        message = f"no complete answer within {self.request.timeout:g} s"
        if self._attempts.error is not None:
            message += f"; the last try met: {self._attempts.error.message}"
        self._end(DeadlineExceededError(message))

    def _is_whole(self) -> bool:
        ended = sum(bool(choice.last.finish_reason) for choice in self.answer.choices.values())
        return ended == self.request.payload.sequences

    def _report_usage(self) -> None:
        if on_usage := self.request.caller.on_usage:
            seen = (self.answer.prompt_tokens, self.answer.completion_tokens)
            before = self._reported
            prompt, completion = map(max, seen, self._used, before)
            self._reported = (prompt, completion)
            if self._reported != before:
                on_usage(prompt - before[0], completion - before[1])

    def _end(self, error: TritonVLLMError | None) -> None:
        if isinstance(error, DeadlineExceededError) and self._is_whole():
            error = None  # it came between the last token and the server's own ending
        self.ended, self._error = True, error
        self._attempts.ended(answered=error is None)
        self._pool.waiting.pop(self._advance, None)
        for timer in (self._deadline_timer, self._retry_timer):
            if timer is not None:
                timer.cancel()
        if self._attempt is not None:
            (_, link, number), self._attempt = self._attempt, None
            link.abort(number)
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
        self._report_usage()
