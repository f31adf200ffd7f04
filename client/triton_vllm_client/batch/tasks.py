"""What a job can ask of a model. A task is one entry of `TASKS`, named after its flag."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec

from triton_vllm_client import Client, Usage
from triton_vllm_client.batch.errors import RowError
from triton_vllm_protocol.requests import Message
from triton_vllm_protocol.sampling import FIELDS, check_sampling
from triton_vllm_protocol.values import Reader, boolean, integer, read_fields, string

DEFAULT_SAMPLING: Final = {"temperature": 0.1, "top_p": 0.95, "max_tokens": 100}


@dataclass(slots=True)
class RowRequest:
    text: str  # the prompt as the results show it
    prompt: str | list[Message]
    adapter: str | None
    parameters: dict[str, Any]  # for sampling, or else the call's keyword arguments
    files: list[bytes] = field(default_factory=list)  # pictures, or a sound
    tools: list[dict[str, Any]] = field(default_factory=list)


Outcome = tuple[dict[str, Any], Usage]
Call = Callable[..., Awaitable[Outcome]]
"""Takes the client, the request, and the keyword arguments for the SDK."""


@dataclass(frozen=True, kw_only=True)
class JobTask:
    needs: str  # the model's task, as its status names it
    model: str  # the same in words
    call: Call | None  # None for generation, which the runner streams
    outputs: Mapping[str, Any]  # its columns in the results, each with a value of its type
    parameters: Mapping[str, Reader[Any]]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    column: str = "prompt"  # the input, unless --template builds it
    more_columns: tuple[str, ...] = ()  # texts that become parameters
    takes_a_file: bool = False  # the input names a file, or holds one
    refuses: tuple[str, ...] = ("chat", "json_schema")  # settings

    def check_parameters(self, name: str, raw: dict[str, Any]) -> dict[str, Any]:
        if self.call is None:
            return check_sampling(raw, name)
        return read_fields(f"for {self.model}, {name}", raw, self.parameters)


async def _embed(client: Client, request: RowRequest, **options: Any) -> Outcome:
    embedding = await client.embed(request.text, **options)
    return {"embedding": embedding.vector}, Usage(embedding.prompt_tokens)


async def _score(client: Client, request: RowRequest, query: str, **options: Any) -> Outcome:
    ranking = await client.rerank(query, [request.text], **options)
    return {"score": ranking.results[0].score}, Usage(ranking.prompt_tokens)


async def _classify(client: Client, request: RowRequest, **options: Any) -> Outcome:
    found = await client.classify(request.text, **options)
    return {"label": found.label, "probability": found.probability}, Usage(found.prompt_tokens)


async def _label(client: Client, request: RowRequest, labels: list[str], **options: Any) -> Outcome:
    found = await client.classify(request.prompt, labels=labels, **options)
    outputs = {"label": found.label, "probability": found.probability}
    outputs["probabilities"] = dict(zip(labels, found.probabilities, strict=True))
    return outputs, Usage(found.prompt_tokens)


async def _transcribe(client: Client, request: RowRequest, **options: Any) -> Outcome:
    heard = await client.transcribe(request.files[0], **options)
    return {"text": heard.text, "language": heard.language, "seconds": heard.seconds}, Usage()


class HttpRowError(RowError):
    """A batch file's line got an answer, which says no."""

    def __init__(self, message: str, outputs: dict[str, Any]) -> None:
        super().__init__(message)
        self.outputs = outputs


class _ReplySummary(msgspec.Struct):
    usage: dict[str, Any] | None = None
    error: dict[str, Any] | None = None


async def _relay(client: Client, request: RowRequest, **options: Any) -> Outcome:
    async with client.relay(**options) as reply:
        status, body = reply.status, b"".join([piece async for piece in reply])
    if not reply.content_type.startswith("application/json"):  # a transcript as text or subtitles
        body = msgspec.json.encode({"text": body.decode()})
    outputs = {"body": msgspec.Raw(body), "status": status}
    summary = msgspec.json.decode(body, type=_ReplySummary)
    if status >= 400:
        raise HttpRowError(f"HTTP {status}: {(summary.error or {}).get('message')}", outputs)
    usage = summary.usage or {}
    read = usage.get("prompt_tokens") or usage.get("input_tokens") or 0
    return outputs, Usage(read, usage.get("completion_tokens") or usage.get("output_tokens") or 0)


_POOLING: Final = {
    name: FIELDS[name] for name in ("truncate_prompt_tokens", "lora_name", "priority")
}
TASKS: Final = {
    "generate": JobTask(
        needs="generate",
        model="a model that generates text",
        call=None,
        outputs={"text": "", "finish_reason": ""},
        parameters=FIELDS,
        defaults=DEFAULT_SAMPLING,
        refuses=(),
    ),
    "embed": JobTask(
        needs="embed",
        model="an embedding model",
        call=_embed,
        # Stored jobs have generation's columns and defaults here too, and must resume.
        outputs={"text": "", "finish_reason": "", "embedding": [0.0]},
        defaults=DEFAULT_SAMPLING,
        parameters=_POOLING | {"dimensions": integer(1, 2**31 - 1), "prompt_name": string(0, 1024)},
    ),
    "score": JobTask(
        needs="rerank",
        model="a reranker",
        call=_score,
        outputs={"score": 0.0},
        parameters=_POOLING,
        column="document",
        more_columns=("query",),
    ),
    "classify": JobTask(
        needs="classify",
        model="a classifier",
        call=_classify,
        outputs={"label": "", "probability": 0.0},
        parameters=_POOLING,
    ),
    "labels": JobTask(
        needs="generate",
        model="a model that generates text",
        call=_label,
        outputs={"label": "", "probability": 0.0, "probabilities": None},
        parameters=_POOLING,
        refuses=("json_schema",),
    ),
    "transcribe": JobTask(
        needs="transcribe",
        model="a speech model",
        call=_transcribe,
        outputs={"text": "", "language": "", "seconds": 0.0},
        parameters={
            "language": string(1, 32),
            "prompt": string(0, 1 << 16),
            "translate": boolean,
            "temperature": FIELDS["temperature"],
        },
        column="audio",
        takes_a_file=True,
    ),
    # The one task with no flag: the input's columns choose it.
    "batch_lines": JobTask(
        needs="",
        model="OpenAI's batch lines",
        call=_relay,
        outputs={},
        parameters={},
        column="custom_id",
        refuses=("chat", "json_schema", "template", "lora_name", "iterations"),
    ),
}
