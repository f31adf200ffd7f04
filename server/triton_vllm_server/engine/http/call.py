"""One call of an ASGI app: the part that a web server would play."""

import asyncio
from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from typing import Any, Final

import msgspec

from triton_vllm_protocol.errors import (
    InternalError,
    ResourceExhaustedError,
    TritonVLLMError,
    parse_error,
)
from triton_vllm_protocol.events import HttpBody, HttpHead
from triton_vllm_protocol.requests import Http
from triton_vllm_server.engine.http.body import Plan
from triton_vllm_server.engine.http.journal import Journal, cannot_continue
from triton_vllm_server.engine.interface import Job, engine_stopped

CURRENT_CALL: Final[ContextVar["HttpCall"]] = ContextVar("current_call")
"""Set for the app's task, and so for every task that the app starts for this call."""

_ERROR_EVENTS: Final = (b'data: {"error"', b"event: error\n", b"event: response.failed\n")
_LONGEST_ID: Final = 256  # every chunk of a stream repeats it
# Other callers' pieces share the way out, and must find gaps in a large reply.
_PIECE_BYTES: Final = 256 << 10
_PIECE_SECONDS: Final = 0.005
_TRACE_HEADERS: Final = ("traceparent", "tracestate")


class HttpCall:
    """Holds the reply back until the engine has answered, so that its status is the true one."""

    def __init__(self, job: Job, request: Http, plan: Plan, lora: Any) -> None:
        self.job = job
        self.request = request
        self.plan = plan
        self.lora = lora
        self.journal = Journal(request.resume)
        self.prompts = 0  # that the handler has submitted
        self.unmeasured: list[tuple[Any, Any]] = []  # prompts, with their parameters
        self.engine_answered = False
        self.dropped_tokens = 0  # of `best_of` candidates that the caller does not get
        self._status = 500
        self._content_type = "application/json"
        self._held: list[bytes] = []
        self._error: Exception | None = None
        self._body_sent = False
        self._flowing = bool(request.resume)  # the caller has its head
        self._hung_up = asyncio.Event()

    def scope(self) -> dict[str, Any]:
        trace = self.job.trace or {}
        headers: dict[str, str] = {name: trace[name] for name in _TRACE_HEADERS if name in trace}
        headers["content-type"] = "application/json"
        if self.job.label and self.job.label.isascii() and len(self.job.label) <= _LONGEST_ID:
            headers["x-request-id"] = self.job.label
        return {
            "type": "http",
            # From 2.4 on, Starlette no longer listens for the disconnect that aborts a stream.
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "method": "POST",
            "scheme": "http",
            "path": self.request.path,
            "query_string": b"",
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        }

    async def receive(self) -> dict[str, Any]:
        if not self._body_sent:
            self._body_sent = True
            return {"type": "http.request", "body": self.plan.body}
        await self._hung_up.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: MutableMapping[str, Any]) -> None:
        if self._hung_up.is_set():
            return
        if message["type"] == "http.response.start":
            self._status = message["status"]
            self._content_type = dict(message["headers"]).get(b"content-type", b"").decode()
        elif data := message.get("body"):
            if data.startswith(_ERROR_EVENTS):
                self._fail(*_read_error_event(data))
            elif self._flowing and self._status == 200:
                self._pass_on(data)
            else:
                self._held.append(data)
                if self.engine_answered and self._content_type.startswith("text/event-stream"):
                    self._send_head()
                    self._pass_on(self._take_held())

    def reword_refusal(self, reword: Callable[[str], str]) -> None:
        if self._status == 400:
            self._held = [reword(self._take_held().decode()).encode()]

    def hang_up(self) -> None:
        self._hung_up.set()

    def _fail(self, status: int, error_body: bytes) -> None:
        """End the call with this error in place of whatever the app would say next."""
        if not self._hung_up.is_set():
            self._status, self._content_type = status, "application/json"
            self._held = [error_body]
            self.hang_up()

    def break_off(self, error: Exception) -> None:
        if not self._hung_up.is_set():
            self._error = error
            self.hang_up()

    def raise_if_broken_off(self) -> None:
        if self._error is not None:
            raise self._error

    def crashed(self, error: Exception) -> None:
        """The app raises an unexpected error even when it has already answered it."""
        if self._status == 200:
            self.break_off(InternalError(f"{type(error).__name__}: {error}"))

    async def finish(self, *, engine_dead: bool) -> None:
        """Send what is still held. Raises where the caller may retry, or a stream broke off."""
        self.raise_if_broken_off()
        if self._status >= 500 or (self._flowing and self._status != 200):
            raise self._server_error(engine_dead)
        if self._flowing:
            self.journal.check_ended()
            return
        body = self._take_held()
        if self.dropped_tokens and self._status == 200:
            body = _charge_for(self.dropped_tokens, body)
        if self.plan.amend_reply and self._status == 200:
            body = self.plan.amend_reply(body)
        self._send_head()
        for start in range(0, len(body), _PIECE_BYTES):
            if start:
                await asyncio.sleep(_PIECE_SECONDS)
            self._emit(body[start : start + _PIECE_BYTES])

    def _send_head(self) -> None:
        self._flowing = True
        self.job.emit(HttpHead(self.job.id, self._status, self._content_type))

    def _take_held(self) -> bytes:
        held, self._held = self._held, []
        return b"".join(held)

    def _pass_on(self, events: bytes) -> None:
        try:
            data, checkpoint = self.journal.splice(events) if self.plan.stream else (events, b"")
        except TritonVLLMError as error:
            self.break_off(error)
        else:
            if data:
                self._emit(data, checkpoint)

    def _emit(self, data: bytes, checkpoint: bytes = b"") -> None:
        used = (self.job.usage.prompt_tokens, self.job.usage.output_tokens)
        self.job.emit(HttpBody(self.job.id, data, checkpoint, *used))

    def _server_error(self, engine_dead: bool) -> TritonVLLMError:
        if engine_dead:
            return engine_stopped("its process died")
        message = str(_error_in(self._take_held()).get("message") or "vLLM gave no reason")
        if type(ours := parse_error(message)) is not TritonVLLMError:
            return ours  # raised inside a handler, which took it for a fault of its own
        if self.request.resume and self._status < 500:
            return cannot_continue(message)
        return (ResourceExhaustedError if self._status == 503 else InternalError)(message)


def _error_in(body: bytes) -> dict[str, Any]:
    try:
        reply = msgspec.json.decode(body, type=dict[str, Any])
    except msgspec.DecodeError:
        return {}
    error = reply.get("error") or reply.get("response", {}).get("error") or reply
    return error if type(error) is dict else {}


def _read_error_event(event: bytes) -> tuple[int, bytes]:
    body = event.partition(b"data: ")[2].strip()
    code = _error_in(body).get("code")
    return code if type(code) is int and code >= 400 else 500, body


def _charge_for(tokens: int, body: bytes) -> bytes:
    reply = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    usage = msgspec.json.decode(reply["usage"])
    usage["completion_tokens"] += tokens
    usage["total_tokens"] += tokens
    return msgspec.json.encode({**reply, "usage": usage})
