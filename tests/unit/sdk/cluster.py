"""Scripted servers behind the SDK's transport seam, on a clock that jumps to the next timer.

A token takes `STEP` seconds. A prompt with "die" in it stops the engine at its third token, and
one with "crash" the whole server. One with "stall" has the engine replaced for a stall.
"""

import asyncio
import functools
import itertools
import random
import selectors

import msgspec

from triton_vllm_client import Client, Retry
from triton_vllm_client._transport.addresses import Address, Endpoint
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import (
    FailedPreconditionError,
    Reason,
    ResourceExhaustedError,
    UnavailableError,
)
from triton_vllm_protocol.events import Delta, Started, Vector
from triton_vllm_protocol.requests import Embed, Request

STEP = 0.1
LATENCY = 0.001
LOST = UnavailableError("lost the connection", Reason.CONNECTION_LOST)


class JumpingLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now = 0.0
        selector = selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def time(self):
        return self.now

    def _jump(self, seconds):
        assert seconds is not None and self.now < 10_000, "something waits for ever"
        self.now += seconds
        return []


def simulated(test):
    """Runs an async test on a `JumpingLoop`. An exception in any callback fails it."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        random.seed(0)
        escaped = []
        with asyncio.Runner(loop_factory=JumpingLoop) as runner:
            runner.get_loop().set_exception_handler(lambda _, context: escaped.append(context))
            runner.run(test(*args, **kwargs))
        assert not escaped

    return run


def now():
    return asyncio.get_running_loop().time()


def later(seconds, action, *args):
    asyncio.get_running_loop().call_later(seconds, action, *args)


def answer(prompt, tokens, index=0):
    return "".join(_word(prompt, index, place) for place in range(tokens))


def _word(prompt, index, place):
    return f" {prompt}.{index}.{place}"


class Node:
    """One server."""

    def __init__(self, capacity=10_000, recovery=1.0, state="serving"):
        self.capacity, self.recovery = capacity, recovery
        self.up, self.state, self.restarts = True, state, 0
        self.refuses_resumes, self.padding, self.makes_progress = False, "", False
        self.probe_seconds = LATENCY
        self.links = []
        self.requests = []  # all that it was sent
        self.open_at_crashes = []

    @property
    def open(self):
        return sum(len(link.calls) for link in self.links)

    def cut(self):
        links, self.links = self.links, []
        for link in links:
            link.close(LOST)

    def kill(self):
        if self.up:
            self.up = False
            self.open_at_crashes.append(self.open)
            self.cut()
            later(self.recovery, setattr, self, "up", True)

    def stop_engine(self, reason=Reason.ENGINE_STOPPED):
        if self.state == "serving":
            self.state = "recovering"
            self.open_at_crashes.append(self.open)
            for link in self.links:
                for number in list(link.calls):
                    link.end(number, UnavailableError("any words", reason))
            later(self.recovery, self._recover)

    def _recover(self):
        self.state, self.restarts = "serving", self.restarts + 1

    async def serve(self, request, emit):
        self.requests.append(request)
        if self.state in ("sleeping", "waking"):
            await asyncio.sleep(self.recovery)
            self.state = "serving"
        if self.state != "serving":
            raise UnavailableError("it is recovering")
        if isinstance(request, Embed):
            return emit(Vector(0, 0, bytes(4), 1))
        if request.resume and self.refuses_resumes:
            raise FailedPreconditionError("other weights")
        return await self._generate(request, emit)

    async def _generate(self, request, emit):
        prompt, length = request.prompts[0], request.sampling["max_tokens"]
        places = [0] * request.sampling.get("n", 1)
        if request.resume:
            points = request.resume
            places = [len(point.token_ids) for point in points]
            for index, point in enumerate(points):
                assert point.cumulative_logprob == -places[index]
                assert point.finished == (places[index] == length)
        emit(Started(0, 1))
        for step in itertools.count():
            for index, place in enumerate(places):
                if place < length:
                    await asyncio.sleep(STEP)
                    places[index] += 1
                    reason = "length" if place + 1 == length else None
                    text = _word(prompt, index, place) + self.padding
                    emit(Delta(0, index, text, [place], reason, cumulative_logprob=-1.0 - place))
            if min(places) == length:
                await asyncio.sleep(LATENCY)
                return
            if step == 2 and "stall" in prompt:
                later(0, self.stop_engine, "engine_stalled")
            if step == 2 and ("die" in prompt or "crash" in prompt):
                later(0, self.stop_engine if "die" in prompt else self.kill)


class ScriptedLink:
    has_carrier, age, silent_for = True, 0.0, 0.0

    def __init__(self, node, on_failure):
        self.calls, self.error = {}, None
        self._node, self._on_failure = node, on_failure
        self._tasks, self._numbers = {}, itertools.count()

    def submit(self, call):
        assert self.error is None
        number = next(self._numbers)
        full = self._node.open >= self._node.capacity
        self.calls[number] = call
        self._tasks[number] = asyncio.create_task(self._carry(number, call, full))
        return number

    async def _carry(self, number, call, full):
        try:
            await asyncio.sleep(LATENCY)
            if full:
                raise ResourceExhaustedError("the queue is full")
            request = msgspec.msgpack.decode(call.request.encoded, type=Request)
            await self._node.serve(request, call.receive)
        except (FailedPreconditionError, ResourceExhaustedError, UnavailableError) as error:
            self.end(number, error)
        else:
            self.end(number, None)

    def end(self, number, error):
        call = self.calls[number]
        self.abort(number)
        call.finish(error)

    def abort(self, number):
        del self.calls[number]
        self._tasks.pop(number).cancel()

    async def status(self):
        await asyncio.sleep(self._node.probe_seconds)
        if self.error:
            raise self.error
        node = self._node
        facts = {"engine_restarts": node.restarts, "state": node.state}
        facts["is_loading"] = node.makes_progress and node.state == "recovering"
        facts["memory_bytes"] = 100 * (node.state == "serving")
        return ModelStatus(name="m", task="generate", source="", context_length=9, **facts)

    def retire(self):
        assert self.error, "a scripted link never ages"

    def close(self, error):
        if self.error is None:
            self.error = error
            self._on_failure(error)
            for number in list(self.calls):
                self.end(number, error)


class ScriptedTransport:
    def __init__(self, nodes, spawn):
        self.spawn = spawn
        self.has_reached_a_server = False
        addresses = [Address(f"node{index}", 1) for index in range(len(nodes))]
        self._nodes = dict(zip(map(Endpoint, addresses, addresses), nodes, strict=True))

    async def endpoints(self):
        return list(self._nodes)

    async def connect(self, endpoint, model, on_failure):
        await asyncio.sleep(LATENCY)
        if not (node := self._nodes[endpoint]).up:
            raise UnavailableError(f"cannot reach {endpoint}")
        self.has_reached_a_server = True
        node.links.append(link := ScriptedLink(node, on_failure))
        return link

    async def close(self):
        pass


def connect(*nodes, on_retry=None, **retry):
    client = Client(retry=Retry(**retry), on_retry=on_retry)
    client._transport = lambda spawn: ScriptedTransport(nodes, spawn)
    return client


async def read(stream):
    """The stream's completion, once it is checked against the chunks."""
    chunks = [chunk async for chunk in stream]
    for choice in (completion := stream.completion()).choices:
        assert "".join(each.text for each in chunks if each.index == choice.index) == choice.text
    return completion


def open_relay(client, tokens=5):
    return client.relay("/generate", b'{"prompt": "p", "max_tokens": %d, "stream": true}' % tokens)


async def relay(client):
    async with open_relay(client) as reply:
        return b"".join([piece async for piece in reply]).decode()
