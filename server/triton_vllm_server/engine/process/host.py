"""Runs an engine for the stub at the other end of a socket."""

import asyncio
import functools
import logging
import os
import socket
from collections.abc import Callable
from typing import Any, Final

import msgspec

from triton_vllm_protocol.errors import InternalError, TritonVLLMError
from triton_vllm_protocol.events import Event
from triton_vllm_protocol.wire.jobs import Job, JobUsage
from triton_vllm_server.config.settings import SettingsError
from triton_vllm_server.engine.interface import Engine, EngineSpec
from triton_vllm_server.engine.process.channel import LogLine, MessagePipe, Order, Report
from triton_vllm_server.engine.stats import Stats

_log = logging.getLogger(__name__)
_encode: Final = msgspec.msgpack.Encoder().encode

_TICK: Final = 0.05


class EngineHost:
    def __init__(self, factory: Callable[[EngineSpec, Stats], Engine]) -> None:
        self.engine: Engine | None = None
        self._factory = factory
        self._loop = asyncio.get_running_loop()
        self._closed = asyncio.Event()
        self._channel = MessagePipe(self._take, self._closed.set)
        self._stats = Stats()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._usage: dict[int, JobUsage] = {}
        self._events: dict[object, tuple[int, list[Event]]] = {}  # by session or plain job
        self._outcomes: list[tuple[int, Any, JobUsage | None]] = []
        self._flush_due = False

    async def serve(self, connection: socket.socket) -> None:
        """Until the stub hangs up or the engine dies."""
        await self._loop.create_unix_connection(lambda: self._channel, sock=connection)
        while not (self._closed.is_set() or (self.engine and self.engine.cause_of_death())):
            await asyncio.sleep(_TICK)
            if self._stats.steps:  # also those that brought no event: they show progress
                self._flush(with_stats=True)
        self._channel.close()

    def log(self, level: int, text: str) -> None:
        """From any thread."""
        self._loop.call_soon_threadsafe(self._channel.send, LogLine(level, text))

    def _take(self, orders: list[Order]) -> None:
        for order in orders:
            if order.method:
                self._tasks[order.key] = self._loop.create_task(self._carry_out(order))
            elif task := self._tasks.get(order.key):
                # A task that is cancelled before its first step runs none of its code.
                task.add_done_callback(lambda _, key=order.key: self._conclude(key, None))  # type: ignore[misc]
                task.cancel()

    async def _carry_out(self, order: Order) -> None:
        outcome: object
        try:
            outcome = await self._call(order.key, order.method, *order.args)
        except TritonVLLMError as error:
            outcome = error.without_frames()
        except SettingsError as error:
            outcome = error
        except Exception as error:  # its class may be one that the stub cannot import
            _log.error("%s failed unexpectedly", order.method, exc_info=error)
            outcome = InternalError(f"{type(error).__name__}: {error}")
        self._conclude(order.key, outcome)

    async def _call(self, key: int, method: str, *args: Any) -> object:
        if method == "attach":
            (self._spec,) = args
            return os.getpid()
        if method == "describe":
            self.engine = self._factory(self._spec, self._stats)
        elif method == "run":
            job: Job = args[0]
            job.emit = functools.partial(self._emit, job.session or ~key, key)
            self._usage[key] = job.usage
        return await getattr(self.engine, method)(*args)

    def _emit(self, destination: int, key: int, event: Event) -> None:
        if pending := self._events.get(destination):
            pending[1].append(event)
        else:
            self._events[destination] = (key, [event])
            self._flush_soon()

    def _conclude(self, key: int, outcome: object) -> None:
        if self._tasks.pop(key, None):
            self._outcomes.append((key, outcome, self._usage.pop(key, None)))
            self._flush_soon()

    def _flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            # After the tasks that this step ends, so that an ending leaves with its last token.
            self._loop.call_soon(lambda: self._loop.call_soon(self._flush))

    def _flush(self, with_stats: bool = False) -> None:
        # With each ending too, so that a status after a reply has counted it.
        stats = self._stats.take() if self._stats.steps and (with_stats or self._outcomes) else None
        events = [(key, _encode(pending)) for key, pending in self._events.values()]
        report = Report(events, self._outcomes, stats)
        self._events, self._outcomes, self._flush_due = {}, [], False
        self._channel.send(report)
