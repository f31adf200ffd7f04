"""Keeps a caller's recordings packed until the engine is nearly ready for them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Final
from weakref import WeakValueDictionary

MAX_SAMPLES: Final = 16_000 * 3600
"""An hour at the usual rate, which takes some 400 MB with its features."""


@dataclass
class _Decoded:
    samples: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    shrunk: asyncio.Event = field(default_factory=asyncio.Event)


class Backlog:
    """Decoding is far quicker than transcribing, and multiplies a file's size many times."""

    def __init__(self) -> None:
        self._callers = WeakValueDictionary[str, _Decoded]()

    @asynccontextmanager
    async def holding(
        self, caller: str, decode: Callable[[], Awaitable[Any]]
    ) -> AsyncIterator[Any]:
        held = self._callers.setdefault(caller, _Decoded())
        async with held.turn:
            while held.samples >= MAX_SAMPLES:
                held.shrunk.clear()
                await held.shrunk.wait()
            samples = await decode()
            held.samples += len(samples)
        try:
            yield samples
        finally:
            held.samples -= len(samples)
            held.shrunk.set()
