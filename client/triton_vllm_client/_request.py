"""Turns a call's arguments into a checked, encoded request.

Requests travel in shared batches, so whatever cannot be encoded must fail here, alone.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, TypedDict

import msgspec

from triton_vllm_protocol.carrier import MAX_WEIGHT
from triton_vllm_protocol.chats import constrain, offer_tools
from triton_vllm_protocol.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    Reason,
    TritonVLLMError,
)
from triton_vllm_protocol.model_names import full_name
from triton_vllm_protocol.requests import Chat, Generate, Message, Request, Resume
from triton_vllm_protocol.sampling import FIELDS, check_sampling
from triton_vllm_protocol.values import Fields, boolean, check_json, integer, refusal, string

Prompt = str | Sequence[int] | Sequence[Message]
"""Text, token ids, or chat messages in OpenAI's form."""

MAX_REQUEST_BYTES: Final = 256 << 20
_MAX_NAME_LENGTH: Final = 1024
_INT32: Final = 2**31 - 1
_UNENCODABLE: Final = (TypeError, ValueError, OverflowError, RecursionError)

_encode: Final = msgspec.msgpack.Encoder().encode
_SHAPING: Final = ("tools", "tool_choice", "response_format", "reasoning")
_caller: Final = string(1, 256)
_weight: Final = integer(1, MAX_WEIGHT)


@dataclass(frozen=True, slots=True)
class Caller:
    """Someone on whose behalf a service makes calls."""

    name: str
    weight: int = 1
    """Its share of a busy engine, against other callers' weights."""

    cache_scope: str = ""
    """Cached prefixes are shared only among callers with the same one."""

    on_usage: Callable[[int, int], object] | None = None
    """Given the prompt and completion tokens of each call as it ends. For an aborted call it may
    be called once more, with what the engine had made meanwhile."""

    fingerprints: dict[str, str] | None = field(default=None, compare=False)
    """Calls that share this dict are all answered by the same weights, or fail. The first answer
    for each model or `MODEL:ADAPTER` fills in its fingerprint."""


class Routing(TypedDict, total=False):
    """The arguments that every call takes."""

    model: str | None
    request_id: str | None
    caller: str | Caller | None
    """A server takes turns among callers. This client is one, unless it asks for another."""
    background: bool
    """Such work yields to all other work."""


class Options(Routing, total=False):
    lora: str | None
    """None is the model's default adapter, and "" the base model."""
    timeout: float | None
    """Seconds, for all tries together."""
    trace: Mapping[str, str] | None
    has_fallback: bool
    """For the gateway: until it has answered, it does not wait for an engine to be rebuilt."""
    awaits_adapter: bool
    """For the gateway: a replica that lacks the adapter is about to get it."""


class RawRequest(NamedTuple):
    """A request to any Triton model, in its own tensors."""

    model: str
    version: str
    label: str
    inputs: Mapping[str, Any]
    outputs: list[str]
    parameters: Mapping[str, Any]
    caller: Caller
    background: bool


class PreparedRequest:
    """One request with all that goes with it."""

    def __init__(self, payload: Request, model: str, caller: Caller, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if (lora := options.get("lora")) is not None:
            payload.sampling["lora_name"] = FIELDS["lora_name"]("lora", lora)
        self.payload, self.adapter = payload, payload.adapter
        self.encoded = self._original = _encode_request(payload)
        self.model, self.caller = model, caller
        self.background = boolean("background", options.get("background", False))
        self.timeout = _seconds(options.get("timeout"))
        self.label = check_name("request_id", options.get("request_id") or "")
        self.trace = _trace_headers(options.get("trace"))
        self.has_fallback = options.get("has_fallback", False)
        self.awaits_adapter = options.get("awaits_adapter", False)
        self.start_over()

    def start_over(self) -> None:
        self.encoded = self._original
        self.broken_by: TritonVLLMError | None = None  # set while it continues a stream
        self._answered_by: str | None = None  # the fingerprint of what the caller has so far

    @property
    def fingerprint(self) -> str | None:
        """That of the weights which must answer it, if not just any may."""
        if self.broken_by is None and self.caller.fingerprints:
            return self.caller.fingerprints.get(full_name(self.model, self.adapter))
        return self._answered_by

    @property
    def wanted_fingerprint(self) -> str | None:
        """As in `carrier.Submission`."""
        return self.fingerprint or (None if self.caller.fingerprints is None else "")

    def accept(self, fingerprint: str) -> FailedPreconditionError | None:
        """Note whose answer follows, or return why it must not be used."""
        if self.fingerprint not in (None, fingerprint):
            name = full_name(self.model, self.adapter or None)
            changed = f"{name!r} has other weights or another template than before"
            return FailedPreconditionError(changed, Reason.OTHER_WEIGHTS)
        self._answered_by = fingerprint
        if self.caller.fingerprints is not None:
            self.caller.fingerprints[full_name(self.model, self.adapter)] = fingerprint
        return None

    def resume_from(self, points: list[Resume], broken_by: TritonVLLMError) -> None:
        # From the bytes, since the caller may have changed its messages meanwhile.
        payload = msgspec.msgpack.decode(self._original, type=Generate)
        if payload.resume:  # a gateway's caller was itself going on
            points = list(map(_joined, payload.resume, points))
        payload.resume, self.broken_by = points, broken_by
        self.encoded = _encode(payload)


def _joined(earlier: Resume, later: Resume) -> Resume:
    last = later if later.token_ids or later.finished else earlier
    return Resume(earlier.token_ids + later.token_ids, last.finished, last.cumulative_logprob)


def generate_request(prompt: Prompt, arguments: dict[str, Any], *, stream: bool) -> Generate:
    """`arguments` are those of `Client.generate`. Only its `Options` are left in them."""
    given, images = arguments.pop("sampling", None), arguments.pop("images", ())
    if not isinstance(given, Mapping | None):
        raise refusal("sampling", "a mapping", given)
    if not isinstance(images, list | tuple):
        raise refusal("images", "a list with the bytes of each picture file", images)
    shape = Fields("", {name: arguments.pop(name, None) for name in _SHAPING})
    fields = {
        name: arguments.pop(name) for name in arguments.keys() - Options.__annotations__.keys()
    }
    sampling = check_sampling({"max_tokens": None, **(given or {}), **fields}, "sampling")
    constrain(sampling, "response_format", shape.given["response_format"])
    read = read_prompt("prompt", prompt)
    if shape.given["tools"] or shape.given["tool_choice"] or shape.flag("reasoning"):
        if not isinstance(read, Chat):
            raise InvalidArgumentError("tools and reasoning need chat messages for a prompt")
        read.parse = True
        offer_tools(read, shape)
    pictures = [check_bytes(f"images[{place}]", image) for place, image in enumerate(images)]
    return Generate([read], sampling, images=pictures, stream=stream)


def read_prompt(name: str, prompt: Prompt) -> str | list[int] | Chat:
    if isinstance(prompt, str):
        return str.__str__(prompt)
    items = _items(name, prompt, "text, token ids or chat messages")
    if not isinstance(items[0], Mapping):
        return _token_ids(name, items)
    for position, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise refusal(f"messages[{position}]", "a chat message", item)
    check_json("messages", messages := [dict(item) for item in items])
    return Chat(messages)


def check_bytes(name: str, value: Any) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview):
        raise refusal(name, "the bytes of a file", value)
    return bytes(value)


def check_caller(caller: str | Caller) -> Caller:
    if not isinstance(caller, Caller):
        caller = Caller(caller)
    if not (caller.on_usage is None or callable(caller.on_usage)):
        raise refusal("on_usage", "a function", caller.on_usage)
    if not isinstance(caller.fingerprints, dict | None):
        raise refusal("fingerprints", "a dict", caller.fingerprints)
    name, scope = _caller("caller", check_name("caller", caller.name)), caller.cache_scope
    checked = (name, _weight("weight", caller.weight), check_name("cache_scope", scope))
    return Caller(*checked, caller.on_usage, caller.fingerprints)


def check_texts(name: str, texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise refusal(name, "a list of strings", texts)
    items = _items(name, texts, "a list of strings")
    for position, item in enumerate(items):
        if not isinstance(item, str):
            raise refusal(f"{name}[{position}]", "a string", item)
    return list(map(str.__str__, items))


def _encode_request(request: Request) -> bytes:
    try:
        encoded = _encode(request)
    except _UNENCODABLE as error:
        field = next(
            (name for name, value in request.sampling.items() if not _encodes(value)), None
        )
        raise InvalidArgumentError(f"{field or 'the prompt'} cannot be sent: {error}") from None
    if len(encoded) > MAX_REQUEST_BYTES:
        raise InvalidArgumentError(
            f"the request has {len(encoded)} bytes; the limit is {MAX_REQUEST_BYTES}"
        )
    return encoded


def _encodes(value: Any) -> bool:
    with contextlib.suppress(*_UNENCODABLE):
        return bool(_encode(value))
    return False


def check_model(model: str) -> str:
    if model == "":
        raise refusal("model", "a model's name", model)
    return check_name("model", model)


def _items(name: str, value: Any, allowed: str) -> list[Any]:
    if not isinstance(value, Iterable) or isinstance(value, bytes | bytearray | Mapping | Set):
        raise refusal(name, allowed, value)
    items = list(value)
    if not items:
        raise InvalidArgumentError(f"{name} is an empty list; it must be {allowed}")
    return items


def _token_ids(name: str, items: list[Any]) -> list[int]:
    for position, item in enumerate(items):
        try:
            if isinstance(item, bool):
                raise TypeError
            items[position] = item = operator.index(item)  # such as NumPy's integers
        except TypeError:
            raise refusal(f"{name}[{position}]", "a token id", item) from None
        if not 0 <= item <= _INT32:
            raise InvalidArgumentError(f"{name}[{position}] must be a token id from 0 to {_INT32}")
    return items


def check_name(field: str, value: Any) -> str:
    if not isinstance(value, str) or len(value) > _MAX_NAME_LENGTH:
        raise refusal(field, f"a string of at most {_MAX_NAME_LENGTH} characters", value)
    try:
        return value.encode().decode()
    except UnicodeError:
        raise refusal(field, "valid Unicode", value) from None


def _seconds(timeout: float | None) -> float | None:
    if timeout is None or timeout == math.inf:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or timeout != timeout:
        raise refusal("timeout", "a number of seconds", timeout)
    return float(max(0, min(timeout, _INT32)))


def _trace_headers(trace: Mapping[str, str] | None) -> dict[str, str] | None:
    """The valid W3C headers among those given, or else those of the current span."""
    propagator, context = _propagator(), None
    if trace is not None:
        if not isinstance(trace, Mapping):
            raise refusal("trace", "a mapping with a W3C traceparent", trace)
        given = {key: trace[key] for key in propagator.fields if key in trace}
        for key, value in given.items():
            if not isinstance(value, str):
                raise refusal(key, "a string", value)
        if not given:
            return None
        context = propagator.extract(given)
    headers: dict[str, str] = {}
    propagator.inject(headers, context)
    return {key: value for key, value in headers.items() if len(value) <= _MAX_NAME_LENGTH} or None


@functools.cache
def _propagator() -> Any:
    """Imported late, so that a command's --help does not wait for it."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()
