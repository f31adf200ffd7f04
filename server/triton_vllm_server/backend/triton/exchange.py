"""Triton's requests and response senders, as the plain types that the rest of the backend takes."""

from __future__ import annotations  # Triton binds most of pb_utils only after the import

import numpy as np
import triton_python_backend_utils as pb_utils

from triton_vllm_protocol.errors import parse_error
from triton_vllm_protocol.tensors import OUTPUTS
from triton_vllm_protocol.wire.intake import Inference
from triton_vllm_server.backend.wire.outbox import Response

_NUMPY_TYPES = {"BYTES": np.object_, "FP32": np.float32, "UINT32": np.uint32}
_DTYPES = {name: _NUMPY_TYPES[spec.datatype] for name, spec in OUTPUTS.items()}


def read_inference(request: pb_utils.InferenceRequest) -> Inference:
    inputs = {tensor.name(): tensor.as_numpy().ravel().tolist() for tensor in request.inputs()}
    requested = request.requested_output_names()
    return Inference(request.request_id(), inputs, request.parameters(), requested)


class TritonSender:
    __slots__ = ("_sender", "is_cancelled")

    def __init__(self, request: pb_utils.InferenceRequest) -> None:
        self._sender = request.get_response_sender()
        self.is_cancelled = self._sender.is_cancelled

    def send(self, response: Response | None, *, final: bool) -> None:
        flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0
        self._sender.send(None if response is None else _for_triton(response), flags=flags)


def _for_triton(response: Response) -> pb_utils.InferenceResponse:
    if isinstance(response, str):
        return pb_utils.InferenceResponse([], pb_utils.TritonError(response, _code(response)))
    return pb_utils.InferenceResponse(
        [pb_utils.Tensor(name, np.array(each, _DTYPES[name])) for name, each in response.items()]
    )


def _code(text: str) -> int:
    """Triton's nearest code, which its HTTP routes turn into a status."""
    error = parse_error(text)
    if error.retryable:
        return pb_utils.TritonError.UNAVAILABLE
    return {
        "INVALID_ARGUMENT": pb_utils.TritonError.INVALID_ARG,
        "FAILED_PRECONDITION": pb_utils.TritonError.INVALID_ARG,
        "NOT_FOUND": pb_utils.TritonError.NOT_FOUND,
    }.get(error.code, pb_utils.TritonError.INTERNAL)
