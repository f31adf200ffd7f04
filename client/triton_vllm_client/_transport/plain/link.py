"""The fallback link: one Triton request for each call, still all on one stream."""

import secrets
from typing import Any

from msgspec.structs import replace

from triton_vllm_client._transport.base import Receiver
from triton_vllm_client._transport.grpc_link import ABORT_ID, GrpcLink
from triton_vllm_client._transport.messages import control_request
from triton_vllm_client._transport.plain.reply import PlainReply
from triton_vllm_client._transport.plain.request import Signature
from triton_vllm_client._transport.plain.steps import name_the_caller
from triton_vllm_protocol import tensors
from triton_vllm_protocol.control import Abort, ModelStatus
from triton_vllm_protocol.errors import TritonVLLMError


class PlainLink(GrpcLink):
    has_carrier = False

    def __init__(self, signature: Signature, *link: Any) -> None:
        super().__init__(*link)
        self._signature, inputs = signature, signature.inputs
        self._has_control = tensors.CONTROL in inputs
        self._abort_at = signature.steps.models or (self._model,) * self._has_control
        self._can_abort = bool(self._abort_at) and tensors.ABORT_TOKEN in inputs
        self._aborts: list[Any] = []
        self._secret = secrets.token_hex(16)
        self._replies: dict[int, PlainReply] = {}

    def submit(self, call: Receiver) -> int:
        inputs = self._signature.inputs_for(call.request.payload)
        number = super().submit(call)
        self._replies[number] = PlainReply(call.request.payload, inputs)
        return number

    def abort(self, number: int) -> None:
        self._replies.pop(number, None)
        super().abort(number)

    async def status(self) -> ModelStatus:
        inputs = tuple(sorted(self._signature.inputs))
        if self._has_control:
            return replace(await super().status(), pipeline_inputs=inputs)
        await self._check_ready()
        self.silent_for = 0.0
        return ModelStatus(
            name=self._model,
            state="serving",
            task=self._signature.task,
            source="",
            context_length=0,
            pipeline_inputs=inputs,
        )

    def _next_request(self) -> Any | None:
        aborted, self._aborted = self._aborted, []
        if aborted and self._can_abort:
            order = Abort([f"{self._secret}{each}" for each in aborted])
            self._aborts += (control_request(model, ABORT_ID, order) for model in self._abort_at)
        if self._aborts:
            return self._aborts.pop()
        if not self._unsent:
            return None
        number = next(iter(self._unsent))
        call, inputs = self._unsent.pop(number), self._replies[number].inputs
        if self._can_abort:
            inputs[tensors.ABORT_TOKEN] = [f"{self._secret}{number}".encode()]
        if call.deadline is not None and tensors.TIMEOUT_SECONDS in self._signature.inputs:
            inputs[tensors.TIMEOUT_SECONDS] = [self._time_left(call)]
        # NVIDIA's backend gives this id to vLLM, so it must differ from other clients' too.
        id = f"{number}-{secrets.token_hex(4)}-{call.request.label}"
        request = self._signature.build(id, inputs)
        # Any other model would take these for sampling fields.
        if self._signature.steps.models:
            name_the_caller(request, call.request.caller, call.request.background)
        return request

    def _take_response(self, response: Any) -> None:
        number = _number(response.id)
        if (reply := self._replies.get(number)) is None:
            return None
        call = self.calls[number]
        try:
            events = reply.read(response)
        except TritonVLLMError as error:
            self.abort(number)
            return call.finish(error)
        final = response.parameters["triton_final_response"].bool_param
        for event in events + reply.endings() if final else events:
            call.receive(event)
        if final or reply.complete:  # the flag can come late, so do not wait for it
            del self._replies[number]
            self._finish(number, None)
        return None

    def _take_error(self, request_id: str, error: TritonVLLMError) -> None:
        number = _number(request_id)
        self._replies.pop(number, None)
        self._finish(number, error)


def _number(request_id: str) -> int:
    return int(request_id.partition("-")[0])
