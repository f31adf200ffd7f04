"""Reads a request that came as the contract's tensors."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from triton_vllm_protocol import tasks
from triton_vllm_protocol import tensors as names
from triton_vllm_protocol.dialects.codec import Codec, Origin
from triton_vllm_protocol.dialects.routes import codec_for
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Chat, Embed, Generate, Request
from triton_vllm_protocol.sampling import FIELDS
from triton_vllm_protocol.values import (
    Fields,
    Reader,
    boolean,
    decode_base64,
    integer,
    json_object,
    list_of,
    parse_json,
    read_fields,
    refusal,
    string,
    text,
)
from triton_vllm_protocol.wire.jobs import Job, discard
from triton_vllm_protocol.wire.ports import Limits

Inputs = Mapping[str, list[Any]]
"""Each input tensor's elements."""

_TRACE_HEADERS = ("traceparent", "tracestate")
_LOGPROB_FIELDS = ("logprobs", "logprob_token_ids")
_BODIES = {
    names.RERANK_REQUEST: tasks.RERANK,
    names.CLASSIFY_REQUEST: tasks.CLASSIFY,
    names.TRANSCRIPTION_REQUEST: tasks.TRANSCRIPTIONS,
    names.AUDIO: tasks.TRANSCRIPTIONS,
}
_INT32 = 2**31 - 1
_token_ids = list_of(integer(0, _INT32), _INT32)
_dimension = integer(1, _INT32)
_caller = string(1, 256)
_scope = string(0, 1024)
_abort_token = string(16, 256)


@dataclass(slots=True)
class PlainRequest:
    request: Request
    codec: Codec | None  # that writes its `text_output`
    outputs: frozenset[str]
    shows_logprobs: bool
    timeout: float | None
    abort_token: str | None
    job: Job  # which has yet to get its id and its way out


def read_plain_request(
    inputs: Inputs, parameters: str, requested: Collection[str], settings: Limits
) -> PlainRequest:
    """`parameters` is Triton's JSON of the request's own parameters."""
    scalars = _json("the request's parameters", parameters, settings) if parameters else {}
    trace = {key: str(scalars.pop(key)) for key in _TRACE_HEADERS if key in scalars}
    job = Job(0, discard, trace=trace or None)
    # Triton does not say which connection a request came by, so those without a name are one.
    job.caller = _caller(names.CALLER, scalars.pop(names.CALLER, "plain"))
    job.background = boolean(names.BACKGROUND, scalars.pop(names.BACKGROUND, False))
    job.cache_scope = _scope(names.CACHE_SCOPE, scalars.pop(names.CACHE_SCOPE, ""))
    inputs = {**_take_stand_ins(scalars), **inputs}
    request: Request
    codec = None
    if names.EMBEDDING_REQUEST in inputs:
        request = _read_embed(inputs, scalars, settings)
    elif tensor := next((each for each in _BODIES if each in inputs), None):
        request = (codec := _read_body(tensor, inputs, settings)).request
    else:
        request = _read_generate(inputs, scalars, settings)
    turned_on = [name for name, flag in names.RETURN_FLAGS.items() if _one(inputs, flag)]
    shows_logprobs = True
    if isinstance(request, Generate) and names.CUMULATIVE_LOGPROB in turned_on:
        sampling = request.sampling
        shows_logprobs = any(sampling.get(name) is not None for name in _LOGPROB_FIELDS)
        if not shows_logprobs:
            sampling["logprobs"] = 0  # or the engine does not add them up
    job.size, job.metered = len(parameters) + sum(map(_size_of, inputs.values())), bool(codec)
    outputs = frozenset([names.TEXT_OUTPUT, *turned_on]).intersection(requested)
    token, timeout = _text(inputs, names.ABORT_TOKEN), _one(inputs, names.TIMEOUT_SECONDS)
    token = None if token is None else _abort_token(names.ABORT_TOKEN, token)
    return PlainRequest(request, codec, outputs, shows_logprobs, timeout, token, job)


def _size_of(elements: list[Any]) -> int:
    return sum(map(len, elements)) if elements and type(elements[0]) is bytes else 4 * len(elements)


def _take_stand_ins(scalars: dict[str, Any]) -> Inputs:
    found: dict[str, list[Any]] = {}
    for name in scalars.keys() & names.STAND_INS:
        is_flag, value = names.INPUTS[name].datatype == "BOOL", scalars.pop(name)
        found[name] = [boolean(name, value) if is_flag else str(value).encode()]
    return found


def _read_body(tensor: str, inputs: Inputs, settings: Limits) -> Codec:
    """These tensors hold the body of an HTTP route, whose reply becomes `text_output`."""
    path, audio = _BODIES[tensor], _one(inputs, names.AUDIO, b"")
    body = {}
    if tensor != names.AUDIO:
        body = json_object(tensor, _json(tensor, _one(inputs, tensor), settings))
    if body.get("stream"):
        raise InvalidArgumentError(f"{tensor} cannot stream; the gateway's {path} can")
    if path == tasks.TRANSCRIPTIONS:
        body.setdefault("response_format", "text")  # so that it can feed an ensemble's next step
        path = tasks.TRANSLATIONS if boolean("translate", body.pop("translate", False)) else path
    if audio.isascii():  # as no audio format is
        audio = decode_base64(names.AUDIO, audio)
    lora = body.pop("lora_name", None)
    origin = Origin(path, secrets.token_hex(8), settings.model_name, file=audio)
    codec = codec_for(path)(Fields("", body), origin)
    codec.request.sampling["lora_name"] = lora
    return codec


def _read_generate(inputs: Inputs, scalars: dict[str, Any], settings: Limits) -> Generate:
    text = _text(inputs, names.TEXT_INPUT)
    token_ids = inputs.get(names.INPUT_TOKEN_IDS)
    messages = None
    if names.MESSAGES in inputs:
        messages = _json(names.MESSAGES, _one(inputs, names.MESSAGES), settings)
    if text == "" and (token_ids is not None or messages is not None):
        text = None  # clients of NVIDIA's backend always send the tensor
    sampling = _read_sampling(inputs, scalars, settings)
    if _one(inputs, names.RETURN_FLAGS[names.PROMPT_LOGPROBS]):
        sampling.setdefault("prompt_logprobs", 0)
    prompts = [each for each in (text, token_ids, messages) if each is not None]
    if len(prompts) != 1:
        raise InvalidArgumentError("give exactly one of text_input, input_token_ids and messages")
    stream = _one(inputs, names.STREAM, False)
    return Generate(
        prompts if messages is None else [Chat(messages)],
        sampling,
        images=[decode_base64(names.IMAGE, each) for each in inputs.get(names.IMAGE, ())],
        stream=stream,
        echo=not _one(inputs, names.EXCLUDE_INPUT_IN_OUTPUT, stream or messages is not None),
        coalesce=True,
    )


def _read_sampling(inputs: Inputs, scalars: dict[str, Any], settings: Limits) -> dict[str, Any]:
    if names.SAMPLING_PARAMETERS not in inputs:
        return scalars
    sampling = _json(names.SAMPLING_PARAMETERS, _one(inputs, names.SAMPLING_PARAMETERS), settings)
    if not isinstance(sampling, dict):
        raise refusal(names.SAMPLING_PARAMETERS, "a JSON object", sampling)
    return sampling


def _embedding_input(name: str, value: Any) -> str | list[int]:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise refusal(name, "a text or a list of token ids", value)
    if any(isinstance(item, str) for item in value):
        raise InvalidArgumentError(f"{name} takes one text: send each in a request of its own")
    return _token_ids(name, value)


def _dimensions(name: str, value: Any) -> int:
    return _dimension(name, value[0] if isinstance(value, list) and len(value) == 1 else value)


def _pooling_params(name: str, value: Any) -> dict[str, Any]:
    return read_fields(name, value, {"dimensions": _dimensions}, prefix=f"{name}.")


_BESIDE = ("lora_name", "truncate_prompt_tokens", "priority")
_EMBEDDING_FIELDS: dict[str, Reader[Any]] = {
    "input": _embedding_input,
    "pooling_params": _pooling_params,
    "prompt_name": text,
    **{name: FIELDS[name] for name in _BESIDE},
}


def _read_embed(inputs: Inputs, scalars: dict[str, Any], settings: Limits) -> Embed:
    name = names.EMBEDDING_REQUEST
    fields = read_fields(name, _json(name, _one(inputs, name), settings), _EMBEDDING_FIELDS)
    if "input" not in fields:
        raise InvalidArgumentError(f"{name} needs input: a text or a list of token ids")
    if inputs.get(names.IMAGE):
        raise InvalidArgumentError(f"{name} takes no image: pictures need a generative model")
    dimensions = fields.get("pooling_params", {}).get("dimensions")
    # NVIDIA's clients send sampling fields with every request, and an adapter only among them.
    given = _read_sampling(inputs, scalars, settings) | fields
    sampling = {key: given[key] for key in _BESIDE if key in given}
    return Embed(
        [fields["input"]], sampling, prompt_name=fields.get("prompt_name"), dimensions=dimensions
    )


def _one(inputs: Inputs, name: str, default: Any = None) -> Any:
    if name not in inputs:
        return default
    if len(inputs[name]) != 1:
        raise InvalidArgumentError(f"{name} must have one element, not {len(inputs[name])}")
    return inputs[name][0]


def _text(inputs: Inputs, name: str) -> str | None:
    data: bytes | None = _one(inputs, name)
    try:
        return None if data is None else data.decode()
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{name} is not UTF-8 (at byte {error.start})") from None


def _json(name: str, source: bytes | str, settings: Limits) -> Any:
    settings.check_json_size(name, source.encode() if isinstance(source, str) else source)
    return parse_json(name, source)
