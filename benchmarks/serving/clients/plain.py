"""A client of NVIDIA's tensor contract that puts all its requests on one gRPC stream."""

import asyncio
import itertools

import grpc
from tritonclient.grpc import service_pb2_grpc

from benchmarks.serving.load import SAMPLING, LoadGenerator
from tests.support.plain import CHANNEL_OPTIONS, build_request
from triton_vllm_protocol.tensors import FINISH_REASON, TEXT_OUTPUT, UNFINISHED

_LENGTH_PREFIX = 4
_UNFINISHED = UNFINISHED.encode()


class Generator(LoadGenerator):
    def __init__(self, url, model, sampling=None):
        self.url, self.model = url, model
        self.sampling = SAMPLING | (sampling or {})
        self.ids = map(str, itertools.count())
        self.calls = {}

    async def open(self):
        self.channel = grpc.aio.insecure_channel(self.url, CHANNEL_OPTIONS)
        await self.channel.channel_ready()

    async def prepare(self, cell):
        self.outgoing = asyncio.Queue()
        stub = service_pb2_grpc.GRPCInferenceServiceStub(self.channel)
        self.reader = asyncio.create_task(self._read(stub.ModelStreamInfer(self._requests())))

    async def ask(self, prompt, adapter, on_text):
        sampling = {**self.sampling, "max_tokens": self.cell.max_tokens}
        if adapter:
            sampling["lora_name"] = adapter
        request = build_request(
            self.model,
            next(self.ids),
            outputs=(TEXT_OUTPUT, FINISH_REASON),
            text_input=prompt,
            stream=self.cell.streamed,
            sampling_parameters=sampling,
            exclude_input_in_output=True,
            return_finish_reason=True,
        )
        request.parameters.clear()  # it ends on finish_reason, so it needs no empty final response
        ended = asyncio.get_running_loop().create_future()
        self.calls[request.id] = on_text, ended
        self.outgoing.put_nowait(request)
        await ended

    async def finish(self):
        self.outgoing.put_nowait(None)
        await self.reader

    async def close(self):
        await self.channel.close()

    async def _requests(self):
        while (request := await self.outgoing.get()) is not None:
            yield request

    async def _read(self, stream):
        reason = "the stream ended"
        try:
            async for message in stream:
                if message.error_message:
                    raise RuntimeError(message.error_message)
                self._deliver(message.infer_response)
        except Exception as error:
            reason = repr(error)
        for _, ended in self.calls.values():
            ended.set_exception(RuntimeError(reason))

    def _deliver(self, response):
        text, finish_reason = response.raw_output_contents
        if response.outputs[0].name != TEXT_OUTPUT:
            text, finish_reason = finish_reason, text
        on_text, ended = self.calls[response.id]
        if len(text) > _LENGTH_PREFIX:
            on_text(text[_LENGTH_PREFIX:].decode())
        if finish_reason[_LENGTH_PREFIX:] != _UNFINISHED:
            del self.calls[response.id]
            ended.set_result(None)
