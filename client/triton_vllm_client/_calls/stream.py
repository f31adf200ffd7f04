"""An answer that is read while it is being generated."""

from collections.abc import AsyncIterator, Callable
from typing import Self

from triton_vllm_client._calls.call import Call
from triton_vllm_client._results import Chunk, Completion, Usage, calls_of, completion_of, usage_of
from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.events import Delta, Output


class Stream:
    """The chunks of one answer. The request is sent by `async with`, or else by the first read.

    Leaving the `async with` block or an `async for` loop early aborts the request.
    """

    __slots__ = ("_answer", "_call", "_choices", "_make_call")

    def __init__(self, choices: int, make_call: Callable[[], Call]) -> None:
        self._call: Call | None = None
        self._choices, self._make_call = choices, make_call
        self._answer = Answer()  # what has been read

    @property
    def usage(self) -> Usage:
        """The tokens of the prompt, and of the chunks read so far."""
        return usage_of(self._answer)

    def completion(self) -> Completion:
        """The chunks read so far, joined."""
        return completion_of(self._answer, self._choices)

    async def aclose(self) -> None:
        """Abort the request, unless it has ended."""
        if self._call is None:
            self._call = self._make_call()
        self._call.abort()

    async def __aenter__(self) -> Self:
        self._started_call()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        # A generator that only the loop holds, so that `break` reaches the `finally`.
        call = self._started_call()
        try:
            while (chunk := await anext(self, None)) is not None:
                yield chunk
        finally:
            call.abort()

    async def __anext__(self) -> Chunk:
        """Read one chunk. Cancelling this, as `asyncio.wait_for` does, loses nothing."""
        call = self._started_call()
        while call.events or not call.ended:
            if not call.events:
                await call.next_event()
            elif (chunk := self._read(call.events.popleft())) is not None:
                call.delivered = True
                return chunk
        call.raise_if_failed()
        raise StopAsyncIteration

    def __del__(self) -> None:
        if self._call is not None and not self._call.ended:
            self._call.abort_soon()

    def _started_call(self) -> Call:
        if self._call is None:
            self._call = self._make_call()
            self._call.on_restart = self._answer.clear
            self._call.start()
        return self._call

    def _read(self, event: Output) -> Chunk | None:
        self._answer.add(event)
        if type(event) is not Delta:
            return None
        has_calls = event.finish_reason and self._answer.choices[event.index].calls
        return Chunk(
            event.index,
            event.text,
            event.token_ids,
            event.finish_reason,
            event.cumulative_logprob,
            event.logprobs,
            event.reasoning,
            calls_of(self._answer.choices[event.index].whole()) if has_calls else (),
        )
