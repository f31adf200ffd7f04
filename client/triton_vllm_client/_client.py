"""The client's public calls."""

import asyncio
import copy
import dataclasses
import functools
import os
import secrets
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, Unpack, cast

import msgspec

from triton_vllm_client._calls.call import Call
from triton_vllm_client._calls.relay import HttpReply, Reply, open_reply
from triton_vllm_client._calls.stream import Stream
from triton_vllm_client._replicas.group import Group
from triton_vllm_client._replicas.pool import Pool
from triton_vllm_client._request import (
    Caller,
    Options,
    PreparedRequest,
    Prompt,
    RawRequest,
    Routing,
    check_bytes,
    check_caller,
    check_model,
    check_name,
    check_texts,
    generate_request,
    read_prompt,
)
from triton_vllm_client._results import (
    Classification,
    Completion,
    Embedding,
    Ranking,
    RetryReport,
    ScoredDocument,
    Segment,
    Tokenized,
    Transcript,
    classification_of,
    completion_of,
    likeliest_of,
)
from triton_vllm_client._settings import TLS, Retry, check_metadata, with_api_key
from triton_vllm_client._transport.addresses import parse_addresses
from triton_vllm_protocol import tensors
from triton_vllm_protocol.answers import Answer
from triton_vllm_protocol.control import ModelStatus, Question
from triton_vllm_protocol.dialects.codec import Codec, Origin
from triton_vllm_protocol.dialects.pooling import ranked
from triton_vllm_protocol.dialects.routes import codec_for
from triton_vllm_protocol.dialects.speech import Speech
from triton_vllm_protocol.errors import (
    InternalError,
    RequestCancelledError,
    TritonVLLMError,
)
from triton_vllm_protocol.events import Vector
from triton_vllm_protocol.labels import read_labels
from triton_vllm_protocol.requests import (
    Chat,
    Classify,
    Embed,
    Label,
    Message,
    Request,
    Rerank,
    Tokenize,
)
from triton_vllm_protocol.sampling import FIELDS, check_sampling
from triton_vllm_protocol.tasks import TRANSCRIPTIONS, TRANSLATIONS
from triton_vllm_protocol.values import Fields, boolean, parse_json, refusal


class Client:
    """Talks to one Triton server or to several replicas. Share one among all of a loop's tasks.

    `url` is `host:port`, several of them (a list, or joined by commas), or a DNS name with many
    addresses. It may be a gateway's gRPC port, whose `api_key` is by default that in
    `TRITON_VLLM_API_KEY`. Nothing connects until the first call. Every failure is a
    `TritonVLLMError`.
    """

    def __init__(
        self,
        url: str | Sequence[str] = "localhost:8001",
        *,
        model: str = "vllm_model",
        api_key: str | None = None,
        retry: Retry = Retry(),  # noqa: B008 (frozen)
        tls: TLS | None = None,
        metadata: Mapping[str, str] | None = None,
        on_retry: Callable[[RetryReport], object] | None = None,
    ) -> None:
        if not (on_retry is None or callable(on_retry)):
            raise refusal("on_retry", "a function", on_retry)
        if not isinstance(retry, Retry):
            raise refusal("retry", "a Retry", retry)
        if not isinstance(tls, TLS | None):
            raise refusal("tls", "a TLS or None", tls)
        addresses = parse_addresses(url)
        pairs = with_api_key(check_metadata({} if metadata is None else metadata), api_key)
        self._model = check_model(model)

        # Imported only now, so that a command's --help does not wait for gRPC.
        from triton_vllm_client._transport.grpc_transport import GrpcTransport

        self._transport = functools.partial(GrpcTransport, addresses, tls, pairs, retry.max_silence)
        self._caller = Caller(f"client-{secrets.token_hex(6)}")
        self._retry = retry
        self._on_retry = on_retry or (lambda _: None)
        self._pool: Pool | None = None
        self._closed = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Abort the open requests, which end as `RequestCancelledError`, and disconnect."""
        self._closed = True
        if self._pool is not None and not self._pool.loop.is_closed():
            await self._pool.close()

    async def generate(self, /, prompt: Prompt, **arguments: Any) -> Completion:
        """Generate a whole answer. Without `max_tokens` it runs until the model stops.

        It takes the `Options` of every call, `images`, and sampling fields such as `temperature`.
        Pass fields that come from outside as `sampling`, where a key such as "model" is refused
        instead of obeyed.

        `tools`, `tool_choice` and `response_format` have OpenAI's forms. With `tools` or
        `reasoning=True`, a chat's answer is parsed into its text, reasoning and calls.
        """
        request = generate_request(prompt, arguments, stream=False)
        return completion_of(await self._run(request, cast(Options, arguments)), request.sequences)

    def stream(self, /, prompt: Prompt, **arguments: Any) -> Stream:
        """Like `generate`, but the answer comes in chunks as it is made."""
        payload = generate_request(prompt, arguments, stream=True)
        request = self._prepare(payload, cast(Options, arguments))
        return Stream(payload.sequences, lambda: Call(self._open_pool(), request))

    async def embed(
        self,
        input: str | Sequence[int],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        priority: int = 0,
        **options: Unpack[Options],
    ) -> Embedding:
        """Embed one text, or one list of token ids. Concurrent calls are batched.

        `prompt_name` picks one of the prompts that a sentence-transformers model was saved with.
        """
        request = Embed([read_prompt("input", input)], _pooling(truncate_prompt_tokens, priority))
        given = Fields("", {"prompt_name": prompt_name, "dimensions": dimensions})
        request.prompt_name = given.read("prompt_name", check_name)
        request.dimensions = given.read("dimensions", FIELDS["max_tokens"])
        vector = _only_vector(await self._run(request, options))
        return Embedding(vector.values, vector.prompt_tokens)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate_prompt_tokens: int | None = None,
        priority: int = 0,
        **options: Unpack[Options],
    ) -> Ranking:
        """Score each document against the query."""
        if not isinstance(query, str):
            raise refusal("query", "a string", query)
        most = None if top_n is None else FIELDS["max_tokens"]("top_n", top_n)
        texts = check_texts("documents", documents)
        sampling = _pooling(truncate_prompt_tokens, priority)
        answer = await self._run(Rerank([*texts], sampling, queries=[str.__str__(query)]), options)
        results = tuple(ScoredDocument(index, score) for score, index in ranked(answer)[:most])
        return Ranking(results, answer.prompt_tokens)

    async def classify(
        self,
        input: Prompt,
        *,
        labels: Sequence[str] | None = None,
        truncate_prompt_tokens: int | None = None,
        priority: int = 0,
        **options: Unpack[Options],
    ) -> Classification:
        """Label one input with a classifier. Concurrent calls are batched.

        With `labels`, a model that generates text is asked instead how likely each is to be its
        answer. The input is then a prompt, which may be chat messages.
        """
        prompt, sampling = read_prompt("input", input), _pooling(truncate_prompt_tokens, priority)
        if labels is None:
            vector = _only_vector(await self._run(Classify([prompt], sampling), options))
            return classification_of(vector)
        labels = read_labels("labels", check_texts("labels", labels))
        if isinstance(prompt, Chat):  # or the answer would begin with its reasoning
            prompt.chat_template_kwargs = {"enable_thinking": False}
        request = Label([prompt], sampling, labels=labels)
        return likeliest_of(labels, _only_vector(await self._run(request, options)))

    async def transcribe(
        self,
        audio: bytes,
        *,
        language: str | None = None,
        prompt: str | None = None,
        translate: bool = False,
        timestamps: bool = False,
        temperature: float = 0.0,
        **options: Unpack[Options],
    ) -> Transcript:
        """Write down the speech in an audio file, or with `translate` its meaning in English."""
        path = TRANSLATIONS if boolean("translate", translate) else TRANSCRIPTIONS
        form = {"language": language, "prompt": prompt, "temperature": temperature}
        form["response_format"] = "verbose_json" if boolean("timestamps", timestamps) else "json"
        codec = Speech(Fields("", form), Origin(path, "", "", file=check_bytes("audio", audio)))
        heard = (await self._run(codec.request, options)).transcript
        segments = tuple(Segment(each.start, each.end, each.text) for each in heard.segments)
        return Transcript(heard.text, heard.language, heard.seconds, segments)

    async def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        **options: Unpack[Options],
    ) -> Tokenized:
        """The tokens that `generate` would give the model for this prompt."""
        opens_answer = boolean("add_generation_prompt", add_generation_prompt)
        if isinstance(read := read_prompt("prompt", prompt), Chat):
            read.add_generation_prompt = opens_answer
        answer = await self._run(Tokenize([read], {"lora_name": ""}, echo=True), options)
        return Tokenized(answer.token_ids, "".join(part.text for part in answer.tokens))

    def relay(
        self,
        path: str,
        body: bytes,
        *,
        file: bytes = b"",
        reply_model: str | None = None,
        **options: Unpack[Options],
    ) -> AbstractAsyncContextManager[HttpReply]:
        """Answer `body` as the gateway's route would, such as `/v1/chat/completions`.

        The body's own `model` is ignored. The reply names `reply_model`, which defaults to the
        adapter or else the model. Leaving the `async with` block early aborts the request.
        The audio routes take their form's fields as JSON, and the recording as `file`.
        """
        kind, body = codec_for(check_name("path", path)), check_bytes("body", body)
        name = reply_model or options.get("lora") or self._name(options.get("model"))
        id = check_name("request_id", options.get("request_id") or secrets.token_hex(16))
        origin = Origin(path, id, check_name("reply_model", name), file=check_bytes("file", file))
        return open_reply(
            kind,
            lambda: self.reply(kind(Fields("", parse_json("the body", body)), origin), **options),
        )

    def reply(self, codec: Codec, **options: Unpack[Options]) -> Reply:
        """What `relay` and the gateway build on: a codec's request, and the bytes of its reply."""
        return Reply(codec, self.call(codec.request, **options))

    def call(self, request: Request, **options: Unpack[Options]) -> Call:
        """For the gateway: any typed request, not yet started."""
        prepared = self._prepare(request, options)
        return Call(self._open_pool(), prepared)

    async def control(self, replica: str, model: str, question: Question) -> bytes:
        """For the gateway: the reply of one of `replicas`."""
        inputs = {tensors.CONTROL: msgspec.json.encode(question)}
        request = RawRequest(
            model, "", "", inputs, [tensors.CONTROL_REPLY], {}, self._caller, False
        )
        async with self._open_pool().infer(request, replica) as results:
            return bytes((await anext(results)).as_numpy(tensors.CONTROL_REPLY)[0])

    def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        version: str = "",
        outputs: Sequence[str] = (),
        parameters: Mapping[str, str | float | bool] | None = None,
        **options: Unpack[Routing],
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        """Call any Triton model by its own tensors, and read its `tritonclient` `InferResult`s.

        An input is an array, or a scalar or nested lists. It is never tried a second time, since
        such a model may keep state.
        """
        for name, value in (("inputs", inputs), ("parameters", parameters or {})):
            if not isinstance(value, Mapping):
                raise refusal(name, "a mapping", value)
        request = RawRequest(
            self._name(options.get("model")),
            check_name("version", version),
            check_name("request_id", options.get("request_id") or ""),
            inputs,
            [check_name("outputs", each) for each in check_texts("outputs", outputs)]
            if outputs
            else [],
            parameters or {},
            self._caller_in(options),
            boolean("background", options.get("background", False)),
        )
        return self._open_pool().infer(request)

    async def metadata(self, model: str | None = None) -> dict[str, Any]:
        """Any Triton model's versions, platform and tensors, as Triton's HTTP API gives them."""
        return await self._open_pool().metadata(self._name(model))

    async def map(
        self,
        /,
        rows: Any,
        *,
        task: str = "generate",
        template: str | None = None,
        chat: bool | None = None,
        system: str | None = None,
        json_schema: Any = None,
        image_column: str | None = None,
        model: str | None = None,
        lora: str | Sequence[str] | None = None,
        compare: bool = False,
        labels: Sequence[str] | None = None,
        expected: str | Sequence[str] = (),
        on_report: Callable[[Any], object] | None = None,
        dry_run: bool = False,
        estimate: bool = False,
        results_file: str | os.PathLike[str] | None = None,
        retry_failed: bool = False,
        concurrency: int | None = None,
        background: bool = True,
        progress: bool = True,
        sampling: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Any:
        """Run `llm-client`'s job on a list, or on a pandas, Polars or Arrow table.

        It returns the same kind, in order, with the columns that `llm-client` writes. A bad row
        fails alone, with its cause under `error`. With a `results_file`, the same call resumes.

        The arguments and their defaults are those of the flags, so `max_tokens` is 100. `task`
        may be "embed", "score", "classify" or "transcribe", and `json_schema` a Pydantic model.

        With `expected`, the report is shown, and given to `on_report`. With `dry_run` or
        `estimate`, their totals are returned in place of the rows.
        """
        from triton_vllm_client.batch.mapping import MapCall  # it builds on this class

        self._open_pool()  # refuses a closed client
        settings: dict[str, Any] = {"template": template, "chat": chat, "system": system}
        settings |= {"json_schema": json_schema, "image_column": image_column, "labels": labels}
        settings |= {"lora_name": [lora] if isinstance(lora, str) else lora, "compare": compare}
        settings["model"] = self._name(model)
        settings["sampling_parameters"] = {**(sampling or {}), **fields}
        options = (results_file, retry_failed, concurrency, background, progress)
        named = [expected] if isinstance(expected, str) else expected
        named = named and check_texts("expected", named)
        call = MapCall(task, settings, *options, self._retry.max_wait, named, on_report)
        if dry_run or estimate:
            return await call.preview(rows, self._for_a_job, only_counts=dry_run)
        return await call.run(rows, self._for_a_job)

    async def status(self, model: str | None = None) -> ModelStatus:
        """Ask what a model is and how it is doing. Counts are summed over the replicas."""
        return await self._group(model).status()

    async def replicas(self, model: str | None = None) -> dict[str, ModelStatus | None]:
        """Each replica's own status, by address, or None where it gives none."""
        return await self._group(model).statuses()

    async def is_healthy(self, model: str | None = None) -> bool:
        """Whether some replica serves the model now."""
        try:
            return (await self.status(model)).healthy
        except TritonVLLMError:
            return False

    async def models(self) -> list[str]:
        """The names of the models that any replica has loaded, sorted."""
        return await self._open_pool().models()

    def _for_a_job(self, model: str, on_retry: Callable[[RetryReport], None]) -> Self:
        """A twin with its own connections, since a job's calls wait and retry as one."""

        def tell_both(report: RetryReport) -> None:
            on_retry(report)
            self._on_retry(report)

        twin = copy.copy(self)
        twin._model, twin._on_retry, twin._pool = model, tell_both, None
        twin._retry = dataclasses.replace(self._retry, batch_job=True)
        return twin

    def _name(self, model: str | None) -> str:
        return self._model if model is None else check_model(model)

    def _caller_in(self, options: Routing) -> Caller:
        return self._caller if (caller := options.get("caller")) is None else check_caller(caller)

    def _prepare(self, request: Request, options: Options) -> PreparedRequest:
        name = self._name(options.get("model"))
        return PreparedRequest(request, name, self._caller_in(options), options)

    async def _run(self, request: Request, options: Options) -> Answer:
        return await self.call(request, **options).run()

    def _group(self, model: str | None) -> Group:
        return self._open_pool().group(self._name(model))

    def _open_pool(self) -> Pool:
        if self._closed:
            raise RequestCancelledError("the client is closed")
        if self._pool is None or self._pool.loop.is_closed():
            self._pool = Pool(self._transport, self._retry, self._on_retry)
        elif self._pool.loop is not asyncio.get_running_loop():
            raise RuntimeError("this Client is in use on another event loop; make one per loop")
        return self._pool


def _pooling(truncate_prompt_tokens: int | None, priority: int) -> dict[str, Any]:
    return check_sampling({"truncate_prompt_tokens": truncate_prompt_tokens, "priority": priority})


def _only_vector(answer: Answer) -> Vector:
    if not answer.vectors:
        raise InternalError("the server ended the request without a result")
    return answer.vectors[0]
