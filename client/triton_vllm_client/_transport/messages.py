"""The part of Triton's gRPC schema that the client uses, in a descriptor pool of its own.

tritonclient's generated modules load NumPy and run only on the newest protobuf runtimes. This
works beside any version of either. A test compares every field with tritonclient's.
"""

import struct
from collections.abc import Iterable
from typing import Any, Final

from google.protobuf import descriptor_pb2, message_factory

SERVICE: Final = "/inference.GRPCInferenceService/"

SCHEMA: Final[dict[str, dict[str, tuple[int, str]]]] = {
    "ServerLiveRequest": {},
    "ServerLiveResponse": {"live": (1, "bool")},
    "ModelReadyRequest": {"name": (1, "string")},
    "ModelReadyResponse": {"ready": (1, "bool")},
    "ModelStatisticsRequest": {},
    "ModelStatisticsResponse": {"model_stats": (1, "ModelStatistics[]")},
    "ModelStatistics": {"name": (1, "string")},
    "ModelMetadataRequest": {"name": (1, "string")},
    "ModelMetadataResponse": {
        "platform": (3, "string"),
        "inputs": (4, "Tensor[]"),
        "outputs": (5, "Tensor[]"),
    },
    "ModelInferRequest": {
        "model_name": (1, "string"),
        "id": (3, "string"),
        "parameters": (4, "Parameter[]"),
        "inputs": (5, "Tensor[]"),
        "outputs": (6, "RequestedOutput[]"),
        "raw_input_contents": (7, "bytes[]"),
    },
    "ModelStreamInferResponse": {
        "error_message": (1, "bytes"),  # a string, but not always valid UTF-8
        "infer_response": (2, "ModelInferResponse"),
    },
    "ModelInferResponse": {
        "id": (3, "string"),
        "parameters": (4, "Parameter[]"),
        "outputs": (5, "Tensor[]"),
        "raw_output_contents": (6, "bytes[]"),
    },
    "Tensor": {"name": (1, "string"), "datatype": (2, "string"), "shape": (3, "int64[]")},
    "RequestedOutput": {"name": (1, "string")},
    "Parameter": {"key": (1, "string"), "value": (2, "InferParameter")},
    "InferParameter": {"bool_param": (1, "bool")},
}
"""Each message's fields, by name: the number, and the type with `[]` if it repeats."""

_PACKAGE: Final = "triton_vllm_client"
_LENGTH: Final = struct.Struct("<I")


def _build_classes() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name=f"{_PACKAGE}.proto", package=_PACKAGE, syntax="proto3"
    )
    for message_name, fields in SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            kind = declared.removesuffix("[]")
            label = kinds.LABEL_OPTIONAL if kind == declared else kinds.LABEL_REPEATED
            field = message.field.add(name=name, number=number, label=label)
            if kind in SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    classes = message_factory.GetMessages([file])
    return {name: classes[f"{_PACKAGE}.{name}"] for name in SCHEMA}


MESSAGES: Final = _build_classes()


def pack_strings(elements: Iterable[bytes]) -> bytes:
    """The contents of a BYTES tensor."""
    return b"".join(part for each in elements for part in (_LENGTH.pack(len(each)), each))


def unpack_strings(contents: bytes) -> list[bytes]:
    elements = []
    end = 0
    while end < len(contents):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(contents, end)[0]
        elements.append(contents[start:end])
    return elements


def single_tensor_request(model: str, id: str, tensor: str, payload: bytes, output: str) -> Any:
    request = MESSAGES["ModelInferRequest"](model_name=model, id=id)
    request.inputs.add(name=tensor, datatype="BYTES", shape=[1])
    request.raw_input_contents.append(_LENGTH.pack(len(payload)) + payload)
    request.outputs.add(name=output)
    return request


def single_tensor_payload(response: Any) -> memoryview:
    return memoryview(response.raw_output_contents[0])[_LENGTH.size :]
