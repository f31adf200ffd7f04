"""The loop behind `llm-client`, `map` and the gateway's Batch API. Retrying is the SDK's job."""

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from triton_vllm_client.batch import LEAST_CONCURRENCY
from triton_vllm_protocol.errors import PermissionDeniedError, Reason, TritonVLLMError

_Row = TypeVar("_Row")


def concurrency_for(max_running: int) -> int:
    """Twice what the replicas can run, so that a row waits for every place that comes free."""
    return max(2 * max_running, LEAST_CONCURRENCY)


async def run_rows(
    rows: AsyncIterable[_Row],
    answer: Callable[[_Row], Coroutine[Any, Any, None]],
    save: Callable[[], Awaitable[bool]],
    concurrency: int,
    save_seconds: float,
) -> None:
    """Answer every row, unless `save` returns False. An error from any of the three ends it."""

    async def answer_all() -> None:
        places = asyncio.Semaphore(concurrency)
        async with asyncio.TaskGroup() as group:
            async for row in rows:
                await places.acquire()
                group.create_task(answer(row)).add_done_callback(lambda _: places.release())

    answering = asyncio.create_task(answer_all())
    try:
        while not answering.done():
            await asyncio.wait([answering], timeout=save_seconds)
            if not await save():
                break
    finally:
        answering.cancel()
        (outcome,) = await asyncio.gather(answering, return_exceptions=True)
    if isinstance(outcome, ExceptionGroup):
        raise outcome.exceptions[0]


def is_servers_fault(error: TritonVLLMError) -> bool:
    """Then no row may fail for it: the job waits, or stops where it can be resumed."""
    is_for_all = error.reason in (Reason.OTHER_WEIGHTS, Reason.LOAD_FAILED)
    is_for_all |= error.retryable or isinstance(error, PermissionDeniedError)
    return is_for_all and error.reason != Reason.KEEPS_CRASHING
