"""The client's half of the carrier: batches out, frames in."""

import itertools
import secrets
from typing import Any, Final

import msgspec

from triton_vllm_client._transport.base import Receiver
from triton_vllm_client._transport.errors import ModelNotReadyError
from triton_vllm_client._transport.grpc_link import GrpcLink
from triton_vllm_client._transport.messages import one_string
from triton_vllm_protocol import tensors
from triton_vllm_protocol.carrier import (
    RENEW_AFTER_BYTES,
    RENEW_AFTER_FRAMES,
    VERSION,
    Batch,
    Frame,
    Submission,
    check_version,
)
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import TritonVLLMError, parse_error
from triton_vllm_protocol.events import Accepted, Done, Event, Failed, Used

MAX_BATCH_REQUESTS: Final = 256
MAX_BATCH_BYTES: Final = 1 << 20  # a larger request travels alone

_NOTICES: Final = frozenset({Accepted, Used, Done, Failed})  # the rest are the answer itself
_decode_frame: Final = msgspec.msgpack.Decoder(Frame).decode
_decode_events: Final[Any] = msgspec.msgpack.Decoder(list[Event]).decode
_encode: Final = msgspec.msgpack.Encoder().encode


class FrameOrder:
    """Puts each run's frames back in order: a new Triton request's can overtake the last's."""

    def __init__(self) -> None:
        self._expected: dict[int, int] = {}
        self._early: dict[tuple[int, int], Frame] = {}

    def release(self, frame: Frame) -> list[Frame]:
        """The frames whose turn has come, now that this one is here."""
        run = frame.run
        self._early[run, frame.number] = frame
        number = self._expected.pop(run, 0)
        due = []
        while (following := self._early.pop((run, number), None)) is not None:
            due.append(following)
            number += 1
        if not (due and due[-1].last):
            self._expected[run] = number
        return due


class CarrierLink(GrpcLink):
    has_carrier = True

    def __init__(self, *link: Any) -> None:
        super().__init__(*link)
        self._session = secrets.token_hex(16)
        self._order = FrameOrder()
        self._last_sent = 0
        self._carried_frames = 0
        self._carried_bytes = 0
        self._renewal_due = False
        self._metered: dict[int, Receiver] = {}  # until the server ends them, aborted or not

    async def status(self) -> ModelStatus:
        check_version((status := await super().status()).protocol, "server")
        return status

    def _finish(self, number: int, error: TritonVLLMError | None) -> None:
        self._metered.pop(number, None)
        super()._finish(number, error)

    def _next_request(self) -> Any | None:
        if not (self._unsent or self._aborted or self._renewal_due):
            return None
        batch = Batch(self._session, self._take_submissions(), self._aborted, VERSION)
        self._aborted = []
        self._carried_frames = self._carried_bytes = 0
        self._renewal_due = False
        # Calls leave in the order of their numbers, so a range tells which this batch holds.
        first = self._last_sent + 1
        if batch.submit:
            self._last_sent = batch.submit[-1].id
        id = f"{first}-{self._last_sent}"
        return one_string(self._model, id, tensors.CARRIER, _encode(batch), tensors.FRAME)

    def _take_submissions(self) -> list[Submission]:
        submissions: list[Submission] = []
        size = 0
        for number, call in self._unsent.items():
            request = call.request
            size += len(request.encoded)
            if submissions and (size > MAX_BATCH_BYTES or len(submissions) == MAX_BATCH_REQUESTS):
                break
            encoded, timeout = msgspec.Raw(request.encoded), self._time_left(call)
            if metered := request.caller.on_usage is not None:
                self._metered[number] = call
            caller = request.caller
            turn = (caller.name, request.background, caller.weight, caller.cache_scope)
            labels = (request.label, request.trace, *turn)
            wanted = request.wanted_fingerprint
            submissions.append(Submission(number, encoded, timeout, *labels, metered, wanted))
        for submission in submissions:
            del self._unsent[submission.id]
        return submissions

    def _take_response(self, response: Any) -> None:
        if not response.raw_output_contents:
            return
        payload = self._unwrap(response)
        self._carried_frames += 1
        self._carried_bytes += len(payload)
        if self._carried_frames >= RENEW_AFTER_FRAMES or self._carried_bytes >= RENEW_AFTER_BYTES:
            self._renewal_due = True
            self._writable.set()
        find_call = self.calls.get
        for frame in self._order.release(_decode_frame(payload)):
            for event in itertools.chain.from_iterable(map(_decode_events, frame.parts)):
                if type(event) in _NOTICES:
                    self._take_notice(event)
                elif (call := find_call(event.id)) is not None:
                    call.receive(event)

    def _take_notice(self, event: Event) -> None:
        if type(event) is Done:
            self._finish(event.id, None)
        elif type(event) is Failed:
            self._finish(event.id, parse_error(event.error, event.reason))
        elif type(event) is Used and (call := self._metered.get(event.id)):
            call.settle(event)
        elif type(event) is Accepted and (call := self.calls.get(event.id)):
            call.accept(event.fingerprint)

    def _take_error(self, request_id: str, error: TritonVLLMError) -> None:
        if not isinstance(error, ModelNotReadyError):
            return self.close(error)  # the session is gone
        first, last = map(int, request_id.split("-"))
        for number in range(first, last + 1):
            self._finish(number, error)
        return None
