"""A caller's values as the tensors and parameters of a Triton request."""

from collections.abc import Mapping
from typing import Any, Final

import msgspec
import numpy
from google.protobuf.wrappers_pb2 import UInt64Value
from tritonclient.grpc import service_pb2
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

from triton_vllm_protocol import tensors
from triton_vllm_protocol.control import Control
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import brief, refusal

_PYTHON_TYPES: Final[dict[str, set[type]]] = {
    "b": {bool},
    "i": {int},
    "u": {int},
    "f": {int, float},
}
_RAW_INPUT_TAG: Final = bytes(
    [service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2]
)
_PARAMETER_TYPES: Final = {bool: "bool", int: "int64", float: "double", str: "string"}


def add_input(request: Any, name: str, datatype: str, rank: int, values: Any) -> None:
    """Missing dimensions are added in front, so that a scalar or an unbatched value fits."""
    array = _as_array(name, datatype, values)
    request.inputs.add(
        name=name, datatype=datatype, shape=[1] * (rank - array.ndim) + [*array.shape]
    )
    if datatype == "BYTES":
        request.raw_input_contents.append(
            serialize_byte_tensor(array).item() if array.size else b""
        )
    else:
        request.raw_input_contents.append(array.tobytes())


def _as_array(name: str, datatype: str, values: Any) -> Any:
    """NumPy alone would make 1 of 1.5, and True of "false"."""
    if datatype == "BF16":
        raise InvalidArgumentError(f"{name} is of the type BF16, which NumPy lacks")
    dtype = numpy.dtype(triton_to_np_dtype(datatype))
    if isinstance(values, numpy.ndarray) and values.dtype == dtype and not dtype.hasobject:
        return values
    try:
        array = numpy.array(values, object)
        if set(map(type, array.flat)) <= _PYTHON_TYPES.get(dtype.kind, {str, bytes}):
            if dtype.kind in "iu" and array.size:
                limits = numpy.iinfo(dtype)
                if not limits.min <= array.min() <= array.max() <= limits.max:
                    raise OverflowError
            if datatype == "BYTES":
                encoded = [each.encode() if type(each) is str else each for each in array.flat]
                return numpy.array(encoded, object).reshape(array.shape)
            return array.astype(dtype)
    except (ValueError, OverflowError):
        pass
    raise refusal(name, f"values of the type {datatype}, in lists of equal length", values)


def set_parameters(request: Any, parameters: Mapping[str, Any]) -> None:
    for name, value in parameters.items():
        try:
            setattr(request.parameters[name], f"{_PARAMETER_TYPES[type(value)]}_param", value)
        except (KeyError, TypeError, ValueError):
            allowed = "text, a number or a flag"
            raise refusal(f"the parameter {brief(name)}", allowed, value) from None
    request.parameters["triton_enable_empty_final_response"].bool_param = True


def one_string(model: str, id: str, tensor: str, payload: bytes, output: str) -> bytes:
    """A serialized request with one string. Protobuf would copy a large one three times."""
    request = service_pb2.ModelInferRequest(model_name=model, id=id)
    request.inputs.add(name=tensor, datatype="BYTES", shape=[1])
    request.outputs.add(name=output)
    size = UInt64Value(value=4 + len(payload)).SerializeToString()[1:]  # as a varint
    length = len(payload).to_bytes(4, "little")
    return b"".join([request.SerializeToString(), _RAW_INPUT_TAG, size, length, payload])


def control_request(model: str, id: str, control: Control) -> bytes:
    payload = msgspec.json.encode(control)
    return one_string(model, id, tensors.CONTROL, payload, tensors.CONTROL_REPLY)
