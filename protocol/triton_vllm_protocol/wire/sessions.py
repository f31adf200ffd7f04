"""The server's side of `triton_vllm_protocol.carrier`. Lives on the event loop."""

import logging
import secrets
import zlib
from collections.abc import Callable

import msgspec

from triton_vllm_protocol.carrier import Batch, Frame, Submission
from triton_vllm_protocol.errors import InvalidArgumentError, ResourceExhaustedError
from triton_vllm_protocol.events import Accepted, Done, Event, Failed
from triton_vllm_protocol.requests import Request
from triton_vllm_protocol.tensors import FRAME
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_protocol.wire.ports import Loop, Outbox, Service

_log = logging.getLogger(__name__)
_encode = msgspec.msgpack.Encoder().encode
_decode_request = msgspec.msgpack.Decoder(Request).decode

_BYTES_TRITON_KEEPS_PER_RESPONSE = 1200
_ENDINGS = (Done, Failed)


class Session:
    """One run of a client's session: from its first open request until none is left."""

    def __init__(
        self, service: Service, outbox: Outbox, loop: Loop, on_end: Callable[[], None]
    ) -> None:
        self._service = service
        self._outbox = outbox
        self._max_unread_bytes = service.settings.max_unread_bytes
        self._on_end = on_end
        self._loop = loop
        self._run = secrets.randbits(62) + 1
        self._frames = 0
        self._caller = ""
        self._carrier: int | None = None
        self._carried_bytes = 0
        self._jobs: dict[int, Job] = {}
        self._parts: list[msgspec.Raw] = []
        self._events: list[Event] = []  # which follow the parts, and have yet to be encoded
        self._flush_due = False

    def take(self, batch: Batch, carrier: int) -> None:
        if self._carrier is not None:
            self._outbox.close(self._carrier)
        self._carrier, self._carried_bytes = carrier, 0
        self._caller = f"session-{zlib.crc32(batch.session.encode()):08x}"  # the name is a secret
        self._outbox.on_cancel(carrier, self._client_left)
        for submission in batch.submit:
            if submission.id in self._jobs:
                self._end(str(InvalidArgumentError(f"the id {submission.id} is already in use")))
                return
            self._submit(submission)
        self.abort(batch.abort)

    def abort(self, ids: list[int]) -> None:
        for each in ids:
            if job := self._jobs.get(each):
                self._service.abort(job)

    def _submit(self, submission: Submission) -> None:
        job = Job(submission.id, self._emit, submission.label, submission.trace, self._run)
        job.forward = self._forward
        job.caller, job.background = submission.caller or self._caller, submission.background
        job.weight, job.cache_scope = submission.weight, submission.cache_scope
        job.metered, job.size = submission.metered, len(submission.request)
        job.fingerprint = submission.fingerprint
        self._jobs[job.id] = job
        try:
            request = _decode_request(submission.request)
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
            self._service.refuse(job, InvalidArgumentError(f"the request is malformed: {error}"))
        else:
            self._service.submit(job, request, submission.timeout)

    def _emit(self, event: Event) -> None:
        self._events.append(event)
        if type(event) in _ENDINGS:
            del self._jobs[event.id]
        if not self._flush_due and type(event) is not Accepted:  # which is worth no frame alone
            self._flush_soon()

    def _forward(self, events: bytes) -> None:
        self._encode_events()
        self._parts.append(msgspec.Raw(events))
        if not self._flush_due:
            self._flush_soon()

    def _encode_events(self) -> None:
        if self._events:
            self._parts.append(msgspec.Raw(_encode(self._events)))
            self._events.clear()

    def _flush_soon(self) -> None:
        self._flush_due = True
        self._loop.call_soon(self._flush)  # after every task that this engine step has woken

    def _flush(self) -> None:
        self._encode_events()
        parts, self._parts, self._flush_due = self._parts, [], False
        if self._carrier is None:
            return
        frame = _encode(Frame(self._run, self._frames, not self._jobs, parts))
        self._frames += 1
        self._outbox.send(self._carrier, {FRAME: [frame]})
        if not self._jobs:
            self._end()
        elif self._carried_bytes > self._max_unread_bytes:
            _log.warning("a client stopped reading; its %d requests are dropped", len(self._jobs))
            limit = f"max_unread_bytes is {self._max_unread_bytes}"
            self._end(str(ResourceExhaustedError(f"the client reads too slowly ({limit})")))
        self._carried_bytes += len(frame) + _BYTES_TRITON_KEEPS_PER_RESPONSE

    def _client_left(self) -> None:
        self._loop.call_soon_threadsafe(self._end, "CANCELLED: the session's stream is gone")

    def _end(self, error: str | None = None) -> None:
        if self._carrier is None:
            return
        self._outbox.close(self._carrier, error)
        self._carrier = None
        self._on_end()
        self.abort(list(self._jobs))
