"""The stub's stand-in for an engine that runs in another process."""

import asyncio
import dataclasses
import itertools
import logging
import os
import shutil
import tempfile
from typing import Any, Final

import msgspec

from triton_vllm_protocol.errors import Reason, TritonVLLMError
from triton_vllm_protocol.events import Event
from triton_vllm_protocol.requests import Request
from triton_vllm_protocol.wire.jobs import Job, discard
from triton_vllm_server.config.planner import Allotment
from triton_vllm_server.config.server_folder import ServerFolder
from triton_vllm_server.engine.interface import (
    PROCESS_DIED,
    Adapter,
    EngineFacts,
    EngineSpec,
    engine_stopped,
)
from triton_vllm_server.engine.process.channel import LogLine, MessagePipe, Order, Report
from triton_vllm_server.engine.process.parent_link import link_to_parent
from triton_vllm_server.engine.process.tree import ProcessTree
from triton_vllm_server.engine.stats import Stats

_log = logging.getLogger(__name__)
_decode_events: Final = msgspec.msgpack.Decoder(list[Event]).decode


class EngineProxy:
    def __init__(self, spec: EngineSpec, stats: Stats, server: ServerFolder) -> None:
        self.steps = 0
        self._stats = stats
        self._parent = link_to_parent(server)
        self._loop = asyncio.get_running_loop()
        self._channel: MessagePipe | None = None
        self._processes: ProcessTree | None = None
        self._keys = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._jobs: dict[int, Job] = {}
        self._unsent: list[Order] = []
        self._is_dead = False
        # vLLM leaves files behind when it is killed, and its sockets' paths must fit 107 bytes.
        is_short = len(os.fsencode(tempfile.gettempdir())) <= 60
        self._scratch = tempfile.mkdtemp(prefix="e", dir=None if is_short else "/tmp")
        self._spec = dataclasses.replace(
            spec, temporary_folder=self._scratch, server_folder=server.path
        )

    async def describe(self) -> EngineFacts:
        connection = await asyncio.to_thread(self._parent.connect)
        _, self._channel = await self._loop.create_unix_connection(
            lambda: MessagePipe(self._receive, self._die), sock=connection
        )
        self._processes = ProcessTree(await self._call("attach", self._spec))
        facts: EngineFacts = await self._call("describe")
        return facts

    async def load(self, allotment: Allotment) -> EngineFacts:
        facts: EngineFacts = await self._call("load", allotment)
        return facts

    async def run(self, job: Job, request: Request, adapter: Adapter | None) -> None:
        key = next(self._keys)
        self._jobs[key] = job
        try:
            remote = dataclasses.replace(job, emit=discard, forward=None)
            await self._call("run", remote, request, adapter, key=key)
        finally:
            del self._jobs[key]

    async def load_adapter(self, adapter: Adapter) -> None:
        await self._call("load_adapter", adapter)

    async def unload_adapter(self, adapter: Adapter) -> None:
        await self._call("unload_adapter", adapter)

    async def ping(self) -> bool:
        return bool(await self._call("ping"))

    def cause_of_death(self) -> str | None:
        return PROCESS_DIED if self._is_dead else None

    async def effort(self) -> object:
        return self._processes and await asyncio.to_thread(self._processes.effort)

    async def memory(self) -> int:
        return await asyncio.to_thread(self._processes.memory) if self._processes else 0

    async def shut_down(self) -> None:
        if self._processes:
            await asyncio.to_thread(self._processes.note_descendants)
        if self._channel:
            self._channel.close()  # which is its order to exit
        if self._processes:
            await asyncio.to_thread(self._processes.end)
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def _call(self, method: str, *args: object, key: int | None = None) -> Any:
        if self._is_dead:
            raise engine_stopped(PROCESS_DIED)
        key = next(self._keys) if key is None else key
        self._calls[key] = answer = self._loop.create_future()
        self._send(Order(key, method, args))
        try:
            outcome = await answer
        except asyncio.CancelledError:
            if method == "run" and key in self._calls:
                # Until the engine has let go of the request, its adapter must stay.
                self._calls[key] = freed = self._loop.create_future()
                self._send(Order(key))
                await freed
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _send(self, order: Order) -> None:
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent.append(order)

    def _flush(self) -> None:
        orders, self._unsent = self._unsent, []
        assert self._channel
        self._channel.send(orders)

    def _receive(self, message: Report | LogLine) -> None:
        if isinstance(message, LogLine):
            return _log.log(message.level, "%s", message.text)
        if message.stats:
            self.steps += message.stats.steps
            self._stats.absorb(message.stats)
        # First, so that the tasks which this wakes add their endings to the same frame.
        for key, outcome, usage in message.outcomes:
            if usage and key in self._jobs:
                self._jobs[key].usage = usage
            if isinstance(outcome, TritonVLLMError) and outcome.reason == Reason.ENGINE_STOPPED:
                self._is_dead = True  # before the host hangs up, so that no retry is let in
            self._answer(key, outcome)
        for key, events in message.events:
            if (job := self._jobs.get(key)) and job.forward:
                job.forward(events)
            elif job:
                for event in _decode_events(events):
                    job.emit(event)
        return None

    def _answer(self, key: int, outcome: object) -> None:
        if not (answer := self._calls.pop(key)).done():
            answer.set_result(outcome)

    def _die(self) -> None:
        self._is_dead = True
        for key in list(self._calls):
            self._answer(key, engine_stopped(PROCESS_DIED))
