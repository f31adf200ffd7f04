"""Sorts Triton requests into plain requests, carrier batches and control requests."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from triton_vllm_protocol import tensors as names
from triton_vllm_protocol.carrier import Batch, check_version
from triton_vllm_protocol.control import Abort, Control, GetStatus, Question
from triton_vllm_protocol.errors import InvalidArgumentError, TritonVLLMError
from triton_vllm_protocol.events import Event, Failed
from triton_vllm_protocol.wire.jobs import Job
from triton_vllm_protocol.wire.plain_reply import PlainResponder
from triton_vllm_protocol.wire.plain_request import Inputs, PlainRequest, read_plain_request
from triton_vllm_protocol.wire.ports import Loop, Outbox, Service
from triton_vllm_protocol.wire.sessions import Session

_T = TypeVar("_T")
_decode_batch = msgspec.msgpack.Decoder(Batch).decode
_decode_control: Callable[[bytes], Control] = msgspec.json.Decoder(Control).decode


class Inference(NamedTuple):
    """One Triton request."""

    id: str
    inputs: Inputs
    parameters: str  # JSON
    requested_outputs: set[str]


class Intake:
    """`accept` may run on any thread; all else runs on the event loop.

    `ask` gives its callback the reply to a question, or an error. `pass_on` tells of an abort
    wherever else its requests may be.
    """

    def __init__(
        self,
        service: Service,
        outbox: Outbox,
        loop: Loop,
        ask: Callable[[Question, Callable[[object], None]], None],
        pass_on: Callable[[str, list[int]], None],
    ) -> None:
        self._service, self._outbox, self._loop = service, outbox, loop
        self._ask, self._pass_on = ask, pass_on
        self._sessions: dict[str, Session] = {}
        self._by_abort_token: dict[str, set[Job]] = {}

    def accept(self, read: Callable[[], Inference], sender: object) -> None:
        label, counted = "", True
        action: Callable[[int], None]
        try:
            inference = read()
            label, counted = inference.id, names.CONTROL not in inference.inputs
            action = self._decode(inference)
        except Exception as error:
            # Without its traceback, which would keep Triton's request alive.
            action = partial(self._refuse, label, _detached(error))
        self._loop.call_soon_threadsafe(action, self._outbox.open(sender, counted=counted))

    def _decode(self, inference: Inference) -> Callable[[int], None]:
        label, inputs, parameters, requested = inference
        if names.CARRIER in inputs:
            _require_output(names.FRAME, requested)
            batch = _decoded(names.CARRIER, inputs, _decode_batch)
            check_version(batch.version, "client")
            return partial(self._take_batch, batch)
        if names.CONTROL in inputs:
            _require_output(names.CONTROL_REPLY, requested)
            control = _decoded(names.CONTROL, inputs, _decode_control)
            if isinstance(control, GetStatus) and control.version is not None:
                check_version(control.version, "client")
            return partial(self._answer, control)
        plain = read_plain_request(inputs, parameters, requested, self._service.settings)
        return partial(self._take_plain, label, plain)

    def _refuse(self, label: str, error: Exception, key: int) -> None:
        def emit(event: Event) -> None:
            assert isinstance(event, Failed)
            self._outbox.close(key, event.error)

        self._service.refuse(Job(key, emit, label), error)

    def _take_plain(self, label: str, plain: PlainRequest, key: int) -> None:
        token, job = plain.abort_token, plain.job

        def forget() -> None:
            if token:
                self._by_abort_token[token].remove(job)
                if not self._by_abort_token[token]:
                    del self._by_abort_token[token]

        def client_left() -> None:
            self._loop.call_soon_threadsafe(self._service.abort, job)

        reply = PlainResponder(self._outbox, key, plain, on_end=forget)
        job.id, job.emit, job.label = key, reply.emit, label
        if token:
            self._by_abort_token.setdefault(token, set()).add(job)
        self._outbox.on_cancel(key, client_left)
        self._service.submit(job, plain.request, plain.timeout)

    def _take_batch(self, batch: Batch, key: int) -> None:
        name = batch.session
        if batch.submit and name not in self._sessions:
            forget = partial(self._sessions.__delitem__, name)
            self._sessions[name] = Session(self._service, self._outbox, self._loop, forget)
        if session := self._sessions.get(name):
            session.take(batch, key)
        else:
            self._outbox.close(key)
        if batch.abort:
            self._pass_on(name, batch.abort)

    def _answer(self, control: Control, key: int) -> None:
        if not isinstance(control, Abort):
            return self._ask(control, partial(self._reply, key))
        for token in control.tokens:
            self.abort_here(token, [])
            self._pass_on(token, [])
        return self._reply(key, {})

    def _reply(self, key: int, reply: object) -> None:
        if isinstance(reply, TritonVLLMError):
            return self._outbox.close(key, str(reply))
        self._outbox.send(key, {names.CONTROL_REPLY: [msgspec.json.encode(reply)]})
        return self._outbox.close(key)

    def abort_here(self, secret: str, ids: list[int]) -> None:
        """Abort a session's requests by id, or the plain requests of an abort token."""
        if session := self._sessions.get(secret):
            session.abort(ids)
        for job in list(self._by_abort_token.get(secret, ())):
            self._service.abort(job)


def _decoded(name: str, inputs: Inputs, decode: Callable[[bytes], _T]) -> _T:
    try:
        (payload,) = inputs[name]
        return decode(payload)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} is malformed: {error}") from None


def _require_output(name: str, requested: set[str]) -> None:
    if name not in requested:
        raise InvalidArgumentError(f"this request must ask for the output {name}")


def _detached(error: Exception) -> Exception:
    if isinstance(error, UnicodeError):
        return InvalidArgumentError("the request's id and parameters must be UTF-8")
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)
