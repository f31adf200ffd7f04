"""Calls that vLLM's HTTP handlers answer: their bodies, and the results in their replies."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

from msgspec import Struct, json

from triton_vllm_client._request import check_texts, http_request, text_or_token_ids
from triton_vllm_client._results import (
    Classification,
    Ranking,
    ScoredDocument,
    Segment,
    Transcript,
)
from triton_vllm_protocol import tasks
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.requests import Generate, Http
from triton_vllm_protocol.sampling import FIELDS
from triton_vllm_protocol.values import boolean, check_json, integer, refusal

_positive: Final = integer(1, 2**31 - 1)


class _Usage(Struct):
    prompt_tokens: int


class _Ranked(Struct):
    index: int
    relevance_score: float


class _Reranked(Struct):
    results: list[_Ranked]
    usage: _Usage


class _Labelled(Struct):
    label: str | None
    probs: list[float]


class _Classified(Struct):
    data: tuple[_Labelled]
    usage: _Usage


class _Transcribed(Struct):
    text: str
    duration: float
    language: str | None = None
    segments: tuple[Segment, ...] | None = None


def rerank_request(
    query: str, documents: Sequence[str], top_n: int | None, lora: str | None, **pooling: Any
) -> Http:
    if not isinstance(query, str):
        raise refusal("query", "a string", query)
    body = {
        "query": str.__str__(query),
        "documents": check_texts("documents", documents),
        "top_n": None if top_n is None else _positive("top_n", top_n),
    }
    return _post(tasks.RERANK, body | _checked(pooling), lora)


def read_ranking(reply: bytes) -> Ranking:
    read = json.decode(reply, type=_Reranked)
    results = tuple(ScoredDocument(each.index, each.relevance_score) for each in read.results)
    return Ranking(results, read.usage.prompt_tokens)


def classify_request(source: str | Sequence[int], lora: str | None, **pooling: Any) -> Http:
    return _post(tasks.CLASSIFY, {"input": text_or_token_ids(source)} | _checked(pooling), lora)


def read_classification(reply: bytes) -> Classification:
    read = json.decode(reply, type=_Classified)
    label, chances = read.data[0].label, read.data[0].probs
    label = label or str(chances.index(max(chances)))
    return Classification(label, max(chances), chances, read.usage.prompt_tokens)


def transcribe_request(
    audio: bytes, translate: bool, timestamps: bool, lora: str | None, **fields: Any
) -> Http:
    path = tasks.TRANSLATIONS if boolean("translate", translate) else tasks.TRANSCRIPTIONS
    if not isinstance(audio, bytes | bytearray | memoryview):
        raise refusal("audio", "the bytes of an audio file", audio)
    form = "verbose_json" if boolean("timestamps", timestamps) else "json"
    return _post(path, fields | {"response_format": form}, lora, bytes(audio))


def read_transcript(reply: bytes) -> Transcript:
    read = json.decode(reply, type=_Transcribed)
    return Transcript(read.text, read.language, read.duration, read.segments or ())


def chat_request(request: Generate, tools: Iterable[Any] | None, tool_choice: Any) -> Http:
    """The same request for the chat route, which is where calls and reasoning are parsed."""
    sampling, why = dict(request.sampling), "tools and reasoning"
    if request.messages is None:
        raise InvalidArgumentError(f"{why} need chat messages for a prompt")
    if request.images:
        raise InvalidArgumentError(f"with {why}, put pictures in the messages, as image_url parts")
    if unfit := sampling.keys() & {"logprobs", "prompt_logprobs", "logprob_token_ids"}:
        raise InvalidArgumentError(f"{min(unfit)} cannot be used with {why}; use relay")
    if "logit_bias" in sampling:
        sampling["logit_bias"] = {str(key): bias for key, bias in sampling["logit_bias"].items()}
    lora = sampling.pop("lora_name", None)
    body = {"messages": request.messages, "stream": request.stream, "return_token_ids": True}
    if tools is not None and not isinstance(tools, list | tuple):
        raise refusal("tools", "a list of tools in OpenAI's form", tools)
    calls = {"tools": tools or None, "tool_choice": tool_choice}
    return _post(tasks.CHAT, sampling | body | calls, lora)


def constraint_for(response_format: Mapping[str, Any] | None) -> dict[str, Any]:
    """OpenAI's `response_format` as sampling fields."""
    match response_format:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"structured_outputs": {"json_object": True}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"structured_outputs": {"json": schema}}
    allowed = 'of the type "json_object", or "json_schema" with a json_schema.schema'
    raise refusal("response_format", allowed, response_format)


def _checked(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: FIELDS[name](name, value) for name, value in fields.items() if value is not None}


def _post(path: str, fields: Mapping[str, Any], lora: str | None, file: bytes = b"") -> Http:
    body = {name: value for name, value in fields.items() if value is not None}
    for name, value in body.items():
        check_json(name, value)
    try:
        return http_request(path, json.encode(body), "model", lora, file)
    except UnicodeError as error:
        raise InvalidArgumentError(f"the request cannot be sent: {error}") from None
