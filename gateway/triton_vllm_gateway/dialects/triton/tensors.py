"""The bodies of Triton's `infer` and `generate`: JSON, and for the first also binary tensors."""

import math
import struct
from typing import Any, Final

import msgspec
import numpy
from msgspec import Struct
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import brief, integer

JSON_LENGTH: Final = "inference-header-content-length"
"""The header that says where a body's JSON ends and its binary tensors begin."""

Parameters = dict[str, str | int | float | bool]


class InputTensor(Struct):
    name: str
    datatype: str
    shape: list[int]
    data: Any = None
    parameters: Parameters = {}


class _Output(Struct):
    name: str
    parameters: Parameters = {}


class InferBody(Struct):
    inputs: list[InputTensor]
    outputs: list[_Output] = []
    parameters: Parameters = {}
    id: str = ""


def read_infer(content: bytes, json_length: str | None) -> tuple[InferBody, dict[str, Any]]:
    """The request, and its inputs as arrays."""
    start = integer(0, len(content))(JSON_LENGTH, json_length or len(content))
    try:
        body = msgspec.json.decode(content[:start], type=InferBody)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InvalidArgumentError(f"the body is no inference request: {error}") from None
    named = {name for each in body.inputs for name in each.parameters}
    named |= {name for each in body.outputs for name in each.parameters}
    if unknown := named - {"binary_data", "binary_data_size"}:
        raise InvalidArgumentError(f"the parameter {brief(min(unknown))} is not relayed")
    arrays = {}
    for tensor in body.inputs:
        binary = None
        if (size := tensor.parameters.get("binary_data_size")) is not None:
            end = start + integer(0, len(content) - start)("binary_data_size", size)
            binary, start = content[start:end], end
        arrays[tensor.name] = as_array(tensor, binary)
    return body, arrays


def as_array(tensor: InputTensor, binary: bytes | None) -> Any:
    try:
        if binary is None:
            array = numpy.array(tensor.data, object)
        elif tensor.datatype == "BYTES":
            array = deserialize_bytes_tensor(binary)
        else:
            array = numpy.frombuffer(binary, triton_to_np_dtype(tensor.datatype) or object)
        if min(tensor.shape, default=0) >= 0 and array.size == math.prod(tensor.shape):
            return array.reshape(tensor.shape)
    except (ValueError, struct.error):
        pass
    raise InvalidArgumentError(
        f"the data of {brief(tensor.name)} do not fit its shape and datatype"
    )


def write_infer(result: Any, request: InferBody) -> tuple[bytes, int | None]:
    """The reply, and the length of its JSON if binary tensors follow."""
    response, outputs, binary = result.get_response(), [], []
    by_default = request.parameters.get("binary_data_output", False)
    wishes = {each.name: each.parameters.get("binary_data", by_default) for each in request.outputs}
    for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": [*tensor.shape]}
        if wishes.get(tensor.name, by_default):
            outputs.append(entry | {"parameters": {"binary_data_size": len(raw)}})
            binary.append(raw)
        else:
            outputs.append(entry | {"data": _elements(result, tensor.name)})
    head = msgspec.json.encode(_origin(response, request.id) | {"outputs": outputs})
    return b"".join([head, *binary]), len(head) if binary else None


def write_generate(result: Any, request_id: str) -> bytes:
    reply = _origin(response := result.get_response(), request_id)
    for tensor in response.outputs:
        elements = _elements(result, tensor.name)
        reply[tensor.name] = elements[0] if len(elements) == 1 else elements
    return msgspec.json.encode(reply)


def _origin(response: Any, request_id: str) -> dict[str, Any]:
    named = {"id": request_id} if request_id else {}
    return named | {"model_name": response.model_name, "model_version": response.model_version}


def _elements(result: Any, name: str) -> list[Any]:
    elements = result.as_numpy(name).ravel().tolist()
    return [each.decode(errors="replace") if type(each) is bytes else each for each in elements]
