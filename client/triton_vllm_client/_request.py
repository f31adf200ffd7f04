"""Turns a call's arguments into a checked, encoded request.

Requests travel in shared batches, so whatever cannot be encoded must fail here, alone.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import msgspec

from triton_vllm_protocol.carrier import MAX_WEIGHT
from triton_vllm_protocol.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    Reason,
    TritonVLLMError,
)
from triton_vllm_protocol.model_names import full_name
from triton_vllm_protocol.requests import Embed, Generate, Http, Message, Request, Resume, Tokenize
from triton_vllm_protocol.sampling import FIELDS, check_sampling
from triton_vllm_protocol.values import boolean, check_json, integer, refusal, string

Prompt = str | Sequence[int] | Sequence[Message]
"""Text, token ids, or chat messages in OpenAI's form."""

MAX_REQUEST_BYTES: Final = 256 << 20
_MAX_NAME_LENGTH: Final = 1024
_INT32: Final = 2**31 - 1
_UNENCODABLE: Final = (TypeError, ValueError, OverflowError, RecursionError)

_encode: Final = msgspec.msgpack.Encoder().encode
_positive: Final = integer(1, _INT32)
_EMBED_VERSIONS: Final = {"priority": 2, "truncate_prompt_tokens": 2, "prompt_name": 3}
_caller: Final = string(1, 256)
_weight: Final = integer(1, MAX_WEIGHT)


class ResumePoint(NamedTuple):
    """How far an answer has come, and what a server needs to go on from there."""

    size: int = 0
    complete: bool = False
    resume: list[Resume] | bytes | None = None  # None if no server can
    version: int = 2  # the oldest protocol that can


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


class Turn(NamedTuple):
    """Whose work a request is, and whether it yields to others."""

    caller: str = ""
    background: bool = False
    weight: int = 1
    cache_scope: str = ""
    on_usage: Callable[[int, int], object] | None = None
    fingerprints: dict[str, str] | None = None


class RawRequest(NamedTuple):
    """A request to any Triton model, in its own tensors."""

    model: str
    version: str
    label: str
    inputs: Mapping[str, Any]
    outputs: list[str]
    parameters: Mapping[str, Any]
    turn: Turn


class PreparedRequest:
    """One request with all that goes with it."""

    def __init__(
        self,
        payload: Request,
        model: str,
        timeout: float | None,
        request_id: str | None = None,
        trace: Mapping[str, str] | None = None,
        turn: Turn = Turn(),  # noqa: B008 (frozen)
    ) -> None:
        self.payload = payload
        self.encoded = self._original = _encode_request(payload)
        self.model = check_model(model)
        self.timeout = _seconds(timeout)
        self.label = "" if request_id is None else _name("request_id", request_id)
        self.trace = _trace_headers(trace)
        self.turn = turn
        self.server_version = 1
        self.start_over()

    def start_over(self) -> None:
        self.broken_by: TritonVLLMError | None = None  # set while it continues a stream
        self._resume: list[Resume] | bytes | None = None
        self._answered_by: str | None = None  # the fingerprint of what the caller has so far
        self.version, self.needs = 1, ""  # the oldest protocol that honours it, and for what
        if isinstance(self.payload, Embed):
            for name, version in _EMBED_VERSIONS.items():
                if getattr(self.payload, name):
                    self.version, self.needs = version, name

    @property
    def adapter(self) -> str | None:
        if isinstance(self.payload, Generate):
            return self.payload.sampling.get("lora_name")
        return None if isinstance(self.payload, Tokenize) else self.payload.lora_name

    @property
    def fingerprint(self) -> str | None:
        """That of the weights which must answer it, if not just any may."""
        if self.broken_by is None and self.turn.fingerprints:
            return self.turn.fingerprints.get(full_name(self.model, self.adapter))
        return self._answered_by

    def accept(self, fingerprint: str) -> FailedPreconditionError | None:
        """Note whose answer follows, or return why it must not be used."""
        if self.fingerprint not in (None, fingerprint):
            name = full_name(self.model, self.adapter or None)
            changed = f"{name!r} has other weights or another template than before"
            return FailedPreconditionError(changed, Reason.OTHER_WEIGHTS)
        self._answered_by = fingerprint
        if self.turn.fingerprints is not None:
            self.turn.fingerprints[full_name(self.model, self.adapter)] = fingerprint
        return None

    def resume_from(self, point: ResumePoint, broken_by: TritonVLLMError) -> None:
        self._resume, self.broken_by = point.resume, broken_by
        self.version, self.needs = point.version, "continuing it"

    def encode_for(self, version: int) -> None:
        self.encoded, self.server_version = self._original, version
        if self._resume:
            # From the bytes, since the caller may have changed its messages meanwhile.
            payload: Any = msgspec.msgpack.decode(self._original, type=Request)
            payload.resume = self._resume if version > 1 else self._resume[0]
            self.encoded = _encode(payload)


def generate_request(
    prompt: Prompt,
    images: Sequence[bytes],
    lora: str | None,
    sampling: Mapping[str, Any] | None,
    fields: Mapping[str, Any],
    *,
    stream: bool,
) -> Generate:
    if sampling is not None and not isinstance(sampling, Mapping):
        raise refusal("sampling", "a mapping", sampling)
    checked = check_sampling({"max_tokens": None, **(sampling or {}), **fields}, "sampling")
    if lora is not None:
        checked["lora_name"] = _adapter(lora)
    request = Generate(images=_images(images), sampling=checked, stream=stream)
    if isinstance(prompt, str):
        request.text = str.__str__(prompt)
        return request
    items = _items("prompt", prompt, "text, token ids or chat messages")
    if isinstance(items[0], Mapping):
        request.messages = _messages(items)
    else:
        request.token_ids = _token_ids("prompt", items)
    return request


def embed_request(
    source: str | Sequence[int],
    dimensions: int | None,
    lora: str | None,
    truncate: int | None,
    priority: int,
    prompt_name: str | None,
) -> Embed:
    return Embed(
        text_or_token_ids(source),
        None if dimensions is None else _positive("dimensions", dimensions),
        _adapter(lora),
        None if truncate is None else _positive("truncate_prompt_tokens", truncate),
        FIELDS["priority"]("priority", priority),
        None if prompt_name is None else _name("prompt_name", prompt_name),
    )


def text_or_token_ids(source: str | Sequence[int]) -> str | list[int]:
    if isinstance(source, str):
        return str.__str__(source)
    return _token_ids("input", _items("input", source, "text or token ids"))


def check_texts(name: str, texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise refusal(name, "a list of strings", texts)
    items = _items(name, texts, "a list of strings")
    for position, item in enumerate(items):
        if not isinstance(item, str):
            raise refusal(f"{name}[{position}]", "a string", item)
    return list(map(str.__str__, items))


def tokenize_request(prompt: str | Sequence[Message], add_generation_prompt: bool) -> Tokenize:
    opens_answer = boolean("add_generation_prompt", add_generation_prompt)
    if isinstance(prompt, str):
        return Tokenize(text=str.__str__(prompt), add_generation_prompt=opens_answer)
    messages = _messages(_items("prompt", prompt, "text or chat messages"))
    return Tokenize(messages=messages, add_generation_prompt=opens_answer)


def http_request(
    path: str, body: bytes, reply_model: str, lora: str | None, file: bytes = b""
) -> Http:
    for name, value in (("body", body), ("file", file)):
        if not isinstance(value, bytes | bytearray | memoryview):
            raise refusal(name, "bytes", value)
    shown = _name("reply_model", reply_model)
    return Http(_name("path", path), bytes(body), shown, _adapter(lora), file=bytes(file))


def raw_request(
    model: str,
    version: str,
    inputs: Mapping[str, Any],
    outputs: Sequence[str],
    parameters: Mapping[str, Any] | None,
    request_id: str | None,
    turn: Turn,
) -> RawRequest:
    for name, value in (("inputs", inputs), ("parameters", parameters or {})):
        if not isinstance(value, Mapping):
            raise refusal(name, "a mapping", value)
    wanted = [_name("outputs", each) for each in check_texts("outputs", outputs)] if outputs else []
    names = (check_model(model), _name("version", version), _name("request_id", request_id or ""))
    return RawRequest(*names, inputs, wanted, parameters or {}, turn)


def _encode_request(request: Request) -> bytes:
    try:
        encoded = _encode(request)
    except _UNENCODABLE:
        raise _blame_field(request) from None
    if len(encoded) > MAX_REQUEST_BYTES:
        raise InvalidArgumentError(
            f"the request has {len(encoded)} bytes; the limit is {MAX_REQUEST_BYTES}"
        )
    return encoded


def check_model(model: str) -> str:
    if model == "":
        raise refusal("model", "a model's name", model)
    return _name("model", model)


def check_turn(caller: str | Caller, background: bool) -> Turn:
    if not isinstance(caller, Caller):
        return Turn(_caller("caller", _name("caller", caller)), boolean("background", background))
    if not (caller.on_usage is None or callable(caller.on_usage)):
        raise refusal("on_usage", "a function", caller.on_usage)
    weight, scope = _weight("weight", caller.weight), _name("cache_scope", caller.cache_scope)
    if not isinstance(caller.fingerprints, dict | None):
        raise refusal("fingerprints", "a dict", caller.fingerprints)
    name, background = check_turn(caller.name, background)[:2]
    return Turn(name, background, weight, scope, caller.on_usage, caller.fingerprints)


def _blame_field(request: Request) -> InvalidArgumentError:
    fields = msgspec.structs.asdict(request)
    for name, value in {**fields.pop("sampling", {}), **fields}.items():
        try:
            _encode(value)
        except _UNENCODABLE as error:
            argument = "prompt" if name == "text" else name
            return InvalidArgumentError(f"{argument} cannot be sent: {error}")
    return InvalidArgumentError("the request cannot be sent")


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


def _messages(items: list[Any]) -> list[Message]:
    for position, item in enumerate(items):
        if not isinstance(item, Mapping):
            raise refusal(f"messages[{position}]", "a chat message", item)
    messages = [dict(item) for item in items]
    check_json("messages", messages)
    return messages


def _images(images: Sequence[bytes]) -> list[bytes]:
    if not isinstance(images, list | tuple):
        raise refusal("images", "a list with the bytes of each picture file", images)
    for position, image in enumerate(images):
        if not isinstance(image, bytes | bytearray | memoryview):
            raise refusal(f"images[{position}]", "the bytes of a picture file", image)
    return [bytes(image) for image in images]


def _adapter(lora: str | None) -> str | None:
    return None if lora is None else str(FIELDS["lora_name"]("lora", lora))


def _name(field: str, value: Any) -> str:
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
        context = propagator.extract(given)
    headers: dict[str, str] = {}
    propagator.inject(headers, context)
    return {key: value for key, value in headers.items() if len(value) <= _MAX_NAME_LENGTH} or None


@functools.cache
def _propagator() -> Any:
    """Imported late, so that a command's --help does not wait for it."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()
