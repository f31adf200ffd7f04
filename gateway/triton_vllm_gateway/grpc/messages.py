"""Triton's messages, from and to the plain types of `triton_vllm_protocol.wire`."""

import struct
from typing import Any, Final, NamedTuple

import msgspec
from tritonclient.grpc import service_pb2

from triton_vllm_gateway.dialects.triton.tensors import InputTensor, as_array
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.tensors import INPUTS, OUTPUTS
from triton_vllm_protocol.values import brief, suggest
from triton_vllm_protocol.wire.intake import Inference
from triton_vllm_protocol.wire.ports import Tensors

_WANTS_FINAL: Final = "triton_enable_empty_final_response"
_IS_FINAL: Final = "triton_final_response"
_TRITONS_OWN: Final = ("triton_", "sequence_", "priority", "timeout")  # which no backend sees
_FORMATS: Final = {"FP32": "f", "UINT32": "I"}
_CONTENTS: Final = {
    **{f"INT{bits}": "int_contents" for bits in (8, 16, 32)},
    **{f"UINT{bits}": "uint_contents" for bits in (8, 16, 32)},
    **{
        kind: f"{kind.lower()}_contents"
        for kind in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")
    },
}


class Asker(NamedTuple):
    """What a request's responses repeat of it."""

    id: str
    model: str
    version: str
    wants_final: bool

    @classmethod
    def of(cls, request: Any) -> "Asker":
        wants_final = (
            _WANTS_FINAL in request.parameters and request.parameters[_WANTS_FINAL].bool_param
        )
        return cls(request.id, request.model_name, request.model_version, wants_final)


def read_parameters(request: Any) -> dict[str, Any]:
    kinds = (
        (name, each, each.WhichOneof("parameter_choice"))
        for name, each in request.parameters.items()
    )
    return {
        name: getattr(each, kind) for name, each, kind in kinds if kind and name != _WANTS_FINAL
    }


def read_arrays(request: Any) -> dict[str, Any]:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise InvalidArgumentError(
            f"raw_input_contents has {len(raw)} entries for {len(request.inputs)} inputs"
        )
    if any(each.parameters for each in (*request.inputs, *request.outputs)):
        raise InvalidArgumentError(
            "a tensor's own parameters, as for shared memory, are not relayed"
        )
    arrays = {}
    for place, each in enumerate(request.inputs):
        field = None if raw else _CONTENTS.get(each.datatype)
        data = [*getattr(each.contents, field)] if field else []
        tensor = InputTensor(each.name, each.datatype, [*each.shape], data)
        arrays[each.name] = as_array(tensor, raw[place] if raw else None)
    return arrays


def read_inference(request: Any) -> Inference:
    """With the checks that Triton makes before its backend sees a request."""
    for each in request.inputs:
        if (spec := INPUTS.get(each.name)) is None:
            raise InvalidArgumentError(
                f"there is no input {brief(each.name)}{suggest(each.name, INPUTS)}"
            )
        if each.datatype != spec.datatype:
            raise InvalidArgumentError(
                f"{each.name} must have the datatype {spec.datatype}, not {brief(each.datatype)}"
            )
    if unknown := (outputs := {each.name for each in request.outputs}) - OUTPUTS.keys():
        raise InvalidArgumentError(
            f"there is no output {brief(min(unknown))}{suggest(min(unknown), OUTPUTS)}"
        )
    inputs = {name: array.ravel().tolist() for name, array in read_arrays(request).items()}
    given = read_parameters(request)
    scalars = {name: each for name, each in given.items() if not name.startswith(_TRITONS_OWN)}
    return Inference(
        request.id, inputs, msgspec.json.encode(scalars).decode(), outputs or {*OUTPUTS}
    )


def write_response(asker: Asker, content: Any = None, *, final: bool = False) -> Any:
    """`content` is an error's text, `Tensors`, or a response of Triton's own."""
    message = service_pb2.ModelStreamInferResponse()
    response = message.infer_response
    if isinstance(content, str):
        message.error_message = content
    elif isinstance(content, dict):
        _add_outputs(response, content)
    elif content is not None:
        response.CopyFrom(content)
    response.id, response.model_name = asker.id, asker.model
    response.model_version = response.model_version or asker.version
    response.parameters[_IS_FINAL].bool_param = final
    return message


def _add_outputs(response: Any, tensors: Tensors) -> None:
    for name, elements in tensors.items():
        datatype = OUTPUTS[name].datatype
        response.outputs.add(name=name, datatype=datatype, shape=[len(elements)])
        if datatype == "BYTES":
            raw = b"".join(len(each).to_bytes(4, "little") + each for each in elements)
        else:
            raw = struct.pack(f"<{len(elements)}{_FORMATS[datatype]}", *elements)
        response.raw_output_contents.append(raw)
