"""A plain gRPC client that knows only the tensor contract: many requests on one stream.

async with PlainClient(server.grpc) as client:
    call = await client.send(text_input="Hello", stream=True).result()
    assert call.error is None and call.text
"""

import asyncio
import itertools
import json
import struct

import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from triton_vllm_protocol.tensors import INPUTS, TEXT_OUTPUT

_FORMATS = {"BOOL": "?", "INT32": "i", "UINT32": "I", "INT64": "q", "FP32": "f"}
_PARAMETERS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


def build_request(model, id, *, parameters=None, outputs=(), datatypes=None, **inputs):
    """Inputs go by tensor name. A list is the tensor's elements, and a dict becomes JSON.

    `datatypes` gives the type of an input that the contract lacks, or a wrong one on purpose.
    """
    request = service_pb2.ModelInferRequest(model_name=model, id=id)
    request.parameters["triton_enable_empty_final_response"].bool_param = True
    for name, value in (parameters or {}).items():
        setattr(request.parameters[name], _PARAMETERS[type(value)], value)
    for name, value in inputs.items():
        datatype = (datatypes or {}).get(name) or INPUTS[name].datatype
        is_many = isinstance(value, list) and name != "messages"
        elements = value if is_many else [value]
        request.inputs.add(name=name, datatype=datatype, shape=[len(elements)])
        request.raw_input_contents.append(_pack(datatype, elements))
    for name in outputs:
        request.outputs.add(name=name)
    return request


def read_outputs(response):
    """Each output's elements, by name. BYTES become text, except the carrier's `payloads`."""
    outputs = {}
    for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        if tensor.datatype != "BYTES":
            elements = [value for (value,) in struct.iter_unpack(_FORMATS[tensor.datatype], raw)]
        elif tensor.name == "frame":
            elements = list(_split(raw))
        else:
            elements = [element.decode() for element in _split(raw)]
        outputs[tensor.name] = elements
    return outputs


def is_final(response):
    return response.parameters["triton_final_response"].bool_param


def _pack(datatype, elements):
    if datatype != "BYTES":
        return struct.pack(f"<{len(elements)}{_FORMATS[datatype]}", *elements)
    texts = [each if isinstance(each, str | bytes) else json.dumps(each) for each in elements]
    encoded = [each.encode() if isinstance(each, str) else each for each in texts]
    return b"".join(struct.pack("<I", len(each)) + each for each in encoded)


def _split(raw):
    start = 0
    while start < len(raw):
        end = start + 4 + struct.unpack_from("<I", raw, start)[0]
        yield raw[start + 4 : end]
        start = end


class Call:
    """All that has come under one request id."""

    def __init__(self, id):
        self.id = id
        self.responses = []  # `read_outputs` of each response that had any
        self.errors = []
        self.finals = 0
        self.model = None  # that its responses name
        self.stream_error = None  # set if the stream ended before this request did
        self.changed = asyncio.Event()

    @property
    def error(self):
        return self.errors[0] if self.errors else self.stream_error

    @property
    def ended(self):
        return bool(self.finals or self.error)

    @property
    def texts(self):
        """Each choice's pieces, joined."""
        return ["".join(pieces) for pieces in zip(*self.column(TEXT_OUTPUT), strict=True)]

    @property
    def text(self):
        return "".join(pieces[0] for pieces in self.column(TEXT_OUTPUT))

    def column(self, name):
        """One output's elements, from each response."""
        return [response[name] for response in self.responses]

    async def until(self, condition, timeout=300):
        async with asyncio.timeout(timeout):
            while not condition():
                self.changed.clear()
                await self.changed.wait()
        return self

    async def started(self):
        """Wait for the first response, or the end."""
        return await self.until(lambda: self.responses or self.ended)

    async def result(self):
        """Wait for the final flag or an error: Triton's own errors have no flag."""
        return await self.until(lambda: self.ended)

    async def closed(self):
        """Wait for the final flag, even after an error."""
        return await self.until(lambda: self.finals or self.stream_error)


class PlainClient:
    """Leaving waits for open requests, since gRPC cancellation can harm Triton. See `cancel`."""

    def __init__(self, url, model="vllm_model", *, deadline=None, key=None):
        self.url, self.model, self.deadline = url, model, deadline
        self.metadata = [("authorization", f"Bearer {key}")] if key else []
        self.calls = {}
        self.strays = []  # messages under an id that was never sent
        self._ids = map(str, itertools.count(1))
        self._outgoing = asyncio.Queue()
        self._ending = None

    async def __aenter__(self):
        self._channel = grpc.aio.insecure_channel(self.url, CHANNEL_OPTIONS)
        self.stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._stream = self.stub.ModelStreamInfer(
            self._requests(), timeout=self.deadline, metadata=self.metadata
        )
        self._reader = asyncio.create_task(self._read())
        return self

    async def __aexit__(self, error_type, error, traceback):
        self._outgoing.put_nowait(None)
        try:
            await asyncio.wait_for(self._reader, 5 if error_type else 300)
        except TimeoutError:
            if not error_type:
                raise
        finally:
            await self._channel.close()

    def send(self, *, model=None, id=None, **fields):
        """Queue a request (see `build_request`) and return its `Call` at once."""
        id = next(self._ids) if id is None else id
        self._outgoing.put_nowait(build_request(model or self.model, id, **fields))
        call = self.calls[id] = Call(id)
        call.stream_error = self._ending
        return call

    async def ask(self, **fields):
        """Send a request and return its `Call` when it has ended."""
        return await self.send(**fields).result()

    def cancel(self):
        """Cancel the gRPC stream, as a careless client would."""
        self._stream.cancel()

    async def _requests(self):
        while (request := await self._outgoing.get()) is not None:
            yield request

    async def _read(self):
        try:
            async for message in self._stream:
                self._record(message)
            self._ending = "the stream ended"
        except grpc.aio.AioRpcError as error:
            self._ending = f"{error.code().name}: {error.details()}"
        except asyncio.CancelledError:
            self._ending = "CANCELLED: the stream was cancelled"
            if asyncio.current_task().cancelling():
                raise
        finally:
            for call in self.calls.values():
                if not call.finals:
                    call.stream_error = self._ending
                    call.changed.set()

    def _record(self, message):
        response = message.infer_response
        if (call := self.calls.get(response.id)) is None:
            self.strays.append(message)
            return
        if message.error_message:
            call.errors.append(message.error_message)
        elif response.outputs:
            call.responses.append(read_outputs(response))
            call.model = response.model_name
        call.finals += is_final(response)
        call.changed.set()
