"""The backend in this process, over the scripted engine, with lists in place of Triton."""

import asyncio
import json
import os

import msgspec

from tests.support import scripted_engine
from tests.support.carrier import events_of
from triton_vllm_protocol.carrier import VERSION, Batch, Frame, Submission
from triton_vllm_protocol.control import GetStatus, ModelStatus
from triton_vllm_protocol.tensors import OUTPUTS
from triton_vllm_protocol.wire.intake import Inference
from triton_vllm_server.backend.instance import Instance, InstanceSpec
from triton_vllm_server.config.repository import TritonConfig
from triton_vllm_server.config.server_folder import ServerFolder

ENDLESS = {"text_input": "!delay=0.01", "stream": True, "sampling_parameters": {"max_tokens": 9999}}


async def until(condition, timeout=30):
    async with asyncio.timeout(timeout):
        while not (value := condition()):
            await asyncio.sleep(0.002)
    return value


class Reply:
    """Stands where Triton's response sender would. Await it for the final flag."""

    def __init__(self):
        self.responses, self.errors, self.finals = [], [], 0
        self.error_was_final = self.cancelled = False

    def send(self, response, *, final):
        assert not self.finals, "a response came after the final flag"
        if isinstance(response, str):
            self.errors.append(response)
            self.error_was_final = final
        elif response:
            self.responses.append(response)
        self.finals += final

    def is_cancelled(self):
        return self.cancelled

    def __await__(self):
        return until(lambda: self.finals and self).__await__()

    async def started(self):
        return await until(lambda: (self.responses or self.finals) and self)

    @property
    def error(self):
        return self.errors[0] if self.errors else None

    @property
    def text(self):
        return b"".join(each["text_output"][0] for each in self.responses).decode()

    @property
    def frames(self):
        return [msgspec.msgpack.decode(each["frame"][0], type=Frame) for each in self.responses]

    @property
    def events(self):
        return [event for frame in self.frames for event in events_of(frame)]


class Backend:
    def __init__(self, folder, factory=scripted_engine.create):
        self.folder = folder
        server = ServerFolder(os.getpid(), folder.parents[2] / "server")
        spec = InstanceSpec(folder.parent.name, folder, TritonConfig(), None, server)
        self.instance = Instance(spec, factory)

    def send(self, reply=None, id="", **inputs):
        """Inputs go by tensor name. A list is the tensor's elements, and a dict becomes JSON."""
        reply = reply or Reply()
        tensors = {name: _elements(name, value) for name, value in inputs.items()}
        self.instance.intake.accept(lambda: Inference(id, tensors, "", set(OUTPUTS)), reply)
        return reply

    def carry(self, *requests, session="session", **fields):
        encode = msgspec.msgpack.encode
        submissions = [
            Submission(id, msgspec.Raw(encode(each)), **fields) for id, each in enumerate(requests)
        ]
        return self.send(carrier=encode(Batch(session, submissions, version=VERSION)))

    async def status(self, version=VERSION):
        reply = await self.send(control=msgspec.json.encode(GetStatus(version))).started()
        return msgspec.json.decode(reply.responses[0]["control_reply"][0], type=ModelStatus)

    async def until_status(self, condition):
        async with asyncio.timeout(30):
            while not condition(status := await self.status()):
                await asyncio.sleep(0.005)
        return status


def _elements(name, value):
    elements = value if isinstance(value, list) and name != "messages" else [value]
    texts = [json.dumps(each) if isinstance(each, dict | list) else each for each in elements]
    return [each.encode() if isinstance(each, str) else each for each in texts]
