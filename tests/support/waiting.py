"""Waiting on conditions. The limits are generous, since they only matter when a test fails."""

import asyncio
import time

_PAUSE = 0.05


def wait_until(condition, what="the condition", timeout=60):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(_PAUSE)
    return value


async def eventually(condition, what="the condition", timeout=60):
    """`wait_until` for a blocking `condition`, while the event loop keeps running."""
    return await asyncio.to_thread(wait_until, condition, what, timeout)
