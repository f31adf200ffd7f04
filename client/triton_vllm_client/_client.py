"""The client's public calls."""

import asyncio
import copy
import dataclasses
import functools
import os
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Self, TypeVar

from triton_vllm_client import _request, _tasks
from triton_vllm_client._calls.answer import Answer
from triton_vllm_client._calls.call import Call
from triton_vllm_client._calls.chat import ChatAnswer
from triton_vllm_client._calls.relay import HttpReply, RelayCall, open_reply, whole_reply
from triton_vllm_client._calls.stream import Stream
from triton_vllm_client._replicas.group import Group
from triton_vllm_client._replicas.pool import Pool
from triton_vllm_client._request import Caller, PreparedRequest, Prompt, Turn
from triton_vllm_client._results import (
    Classification,
    Completion,
    Embedding,
    Ranking,
    RetryReport,
    Tokenized,
    Transcript,
)
from triton_vllm_client._settings import TLS, Retry, check_metadata
from triton_vllm_client._transport.addresses import parse_addresses
from triton_vllm_protocol.control import ModelStatus
from triton_vllm_protocol.errors import (
    InternalError,
    InvalidArgumentError,
    RequestCancelledError,
    TritonVLLMError,
)
from triton_vllm_protocol.events import Event, Tokens, Vector
from triton_vllm_protocol.requests import Generate, Http, Message
from triton_vllm_protocol.sampling import check_sampling
from triton_vllm_protocol.values import boolean, refusal

_E = TypeVar("_E", bound=Event)


class Client:
    """Talks to one Triton server or to several replicas. Share one among all of a loop's tasks.

    `url` is `host:port`, several of them (a list, or joined by commas), or a DNS name with many
    addresses. Nothing connects until the first call. Every failure is a `TritonVLLMError`.
    """

    def __init__(
        self,
        url: str | Sequence[str] = "localhost:8001",
        *,
        model: str = "vllm_model",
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
        pairs = check_metadata({} if metadata is None else metadata)
        self._model = _request.check_model(model)

        # Imported only now, so that a command's --help does not wait for gRPC.
        from triton_vllm_client._transport.grpc_transport import GrpcTransport

        self._transport = functools.partial(GrpcTransport, addresses, tls, pairs, retry.max_silence)
        self._caller = f"client-{secrets.token_hex(6)}"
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

    async def generate(
        self,
        /,
        prompt: Prompt,
        *,
        model: str | None = None,
        lora: str | None = None,
        images: Sequence[bytes] = (),
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | None = None,
        reasoning: bool = False,
        timeout: float | None = None,
        request_id: str | None = None,
        trace: Mapping[str, str] | None = None,
        caller: str | Caller | None = None,
        background: bool = False,
        sampling: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Completion:
        """Generate a whole answer. Without `max_tokens` it runs until the model stops.

        `fields` are sampling fields, such as `temperature`. Pass fields that come from outside
        as `sampling`, where a key such as "model" is refused instead of obeyed. `lora=None` is
        the model's default adapter and `lora=""` the base model. `timeout` covers all tries.

        `tools`, `tool_choice` and `response_format` have OpenAI's forms. With `tools` or
        `reasoning`, a chat's answer is parsed into its text, reasoning and calls.

        A server takes turns among callers. This client is one, unless `caller` names another on
        whose behalf it asks. `background` work yields to all other work.
        """
        asked = _request.generate_request(prompt, images, lora, sampling, fields, stream=False)
        payload, answer = _shaped(asked, tools, tool_choice, response_format, reasoning)
        turn = self._turn(caller, background)
        request = PreparedRequest(payload, self._name(model), timeout, request_id, trace, turn)
        for event in await Call(self._open_pool(), request, answer).run():
            answer.add(event)
        answer.end()
        return answer.completion()

    def stream(
        self,
        /,
        prompt: Prompt,
        *,
        model: str | None = None,
        lora: str | None = None,
        images: Sequence[bytes] = (),
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        response_format: Mapping[str, Any] | None = None,
        reasoning: bool = False,
        timeout: float | None = None,
        request_id: str | None = None,
        trace: Mapping[str, str] | None = None,
        caller: str | Caller | None = None,
        background: bool = False,
        sampling: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Stream:
        """Like `generate`, but the answer comes in chunks as it is made."""
        asked = _request.generate_request(prompt, images, lora, sampling, fields, stream=True)
        payload, answer = _shaped(asked, tools, tool_choice, response_format, reasoning)
        turn = self._turn(caller, background)
        request = PreparedRequest(payload, self._name(model), timeout, request_id, trace, turn)
        return Stream(answer, lambda: Call(self._open_pool(), request, answer))

    async def embed(
        self,
        input: str | Sequence[int],
        *,
        model: str | None = None,
        lora: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        priority: int = 0,
        timeout: float | None = None,
        request_id: str | None = None,
        trace: Mapping[str, str] | None = None,
        caller: str | Caller | None = None,
        background: bool = False,
    ) -> Embedding:
        """Embed one text, or one list of token ids. Concurrent calls are batched.

        `prompt_name` picks one of the prompts that a sentence-transformers model was saved with.
        """
        options = (truncate_prompt_tokens, priority, prompt_name)
        payload = _request.embed_request(input, dimensions, lora, *options)
        turn = self._turn(caller, background)
        request = PreparedRequest(payload, self._name(model), timeout, request_id, trace, turn)
        vector = _only(Vector, await Call(self._open_pool(), request).run())
        return Embedding(vector.values, vector.prompt_tokens)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        truncate_prompt_tokens: int | None = None,
        priority: int = 0,
        model: str | None = None,
        lora: str | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        trace: Mapping[str, str] | None = None,
        caller: str | Caller | None = None,
        background: bool = False,
    ) -> Ranking:
        """Score each document against the query."""
        options = {"truncate_prompt_tokens": truncate_prompt_tokens, "priority": priority}
        payload = _tasks.rerank_request(query, documents, top_n, lora, **options)
        turn = self._turn(caller, background)
        request = PreparedRequest(payload, self._name(model), timeout, request_id, trace, turn)
        return _tasks.read_ranking(whole_reply(await Call(self._open_pool(), request).run()))

    async def classify(
        self,
        input: str | Sequence[int],
        *,
        truncate_prompt_tokens: int | None = None,
        priority: int = 0,
        model: str | None = None,
        lora: str | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        trace: Mapping[str, str] | None = None,
        caller: str | Caller | None = None,
        background: bool = False,
    ) -> Classification:
        """Label one text, or one list of token ids. Concurrent calls are batched."""
        options = {"truncate_prompt_tokens": truncate_prompt_tokens, "priority": priority}
        payload = _tasks.classify_request(input, lora, **options)
        turn = self._turn(caller, background)
        request = PreparedRequest(payload, self._name(model), timeout, request_id, trace, turn)
        return _tasks.read_classification(whole_reply(await Call(self._open_pool(), request).run()))

    async def transcribe(
        self,
        audio: bytes,
        *,
        language: str | None = None,
        prompt: str | None = None,
        translate: bool = False,
        timestamps: bool = False,
        temperature: float = 0.0,
        model: str | None = None,
        lora: str | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        trace: Mapping[str, str] | None = None,
        caller: str | Caller | None = None,
        background: bool = False,
    ) -> Transcript:
        """Write down the speech in an audio file, or with `translate` its meaning in English."""
        options = {"language": language, "prompt": prompt, "temperature": temperature}
        payload = _tasks.transcribe_request(audio, translate, timestamps, lora, **options)
        turn = self._turn(caller, background)
        request = PreparedRequest(payload, self._name(model), timeout, request_id, trace, turn)
        return _tasks.read_transcript(whole_reply(await Call(self._open_pool(), request).run()))

    async def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        model: str | None = None,
        add_generation_prompt: bool = True,
        timeout: float | None = None,
        caller: str | Caller | None = None,
        background: bool = False,
    ) -> Tokenized:
        """The tokens that `generate` would give the model for this prompt."""
        payload = _request.tokenize_request(prompt, add_generation_prompt)
        turn = self._turn(caller, background)
        request = PreparedRequest(payload, self._name(model), timeout, turn=turn)
        tokens = _only(Tokens, await Call(self._open_pool(), request).run())
        return Tokenized(tokens.token_ids, tokens.text)

    def relay(
        self,
        path: str,
        body: bytes,
        *,
        file: bytes = b"",
        reply_model: str | None = None,
        model: str | None = None,
        lora: str | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        trace: Mapping[str, str] | None = None,
        caller: str | Caller | None = None,
        background: bool = False,
    ) -> AbstractAsyncContextManager[HttpReply]:
        """POST `body` to one of vLLM's HTTP routes, such as `/v1/chat/completions`.

        The body's own `model` is ignored. The reply names `reply_model`, which defaults to the
        adapter or else the model. Leaving the `async with` block early aborts the request.
        The audio routes take their form's fields as JSON, and the recording as `file`.
        """
        name = self._name(model)
        shown = (lora or name) if reply_model is None else reply_model
        payload = _request.http_request(path, body, shown, lora, file)
        turn = self._turn(caller, background)
        request = PreparedRequest(payload, name, timeout, request_id, trace, turn)
        return open_reply(RelayCall(self._open_pool(), request))

    def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        model: str | None = None,
        version: str = "",
        outputs: Sequence[str] = (),
        parameters: Mapping[str, str | float | bool] | None = None,
        request_id: str | None = None,
        caller: str | Caller | None = None,
        background: bool = False,
    ) -> AbstractAsyncContextManager[AsyncIterator[Any]]:
        """Call any Triton model by its own tensors, and read its `tritonclient` `InferResult`s.

        An input is an array, or a scalar or nested lists. It is never tried a second time, since
        such a model may keep state.
        """
        turn = self._turn(caller, background)
        name = self._name(model)
        request = _request.raw_request(name, version, inputs, outputs, parameters, request_id, turn)
        return self._open_pool().infer(request)

    async def metadata(self, model: str | None = None) -> dict[str, Any]:
        """Any Triton model's versions, platform and tensors, as Triton's HTTP API gives them."""
        return await self._open_pool().metadata(_request.check_model(self._name(model)))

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
        lora: str | None = None,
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
        """
        from triton_vllm_client.batch.mapping import MapCall  # it builds on this class

        self._open_pool()  # refuses a closed client
        settings = {
            "template": template,
            "chat": chat,
            "system": system,
            "json_schema": json_schema,
            "image_column": image_column,
            "model": _request.check_model(self._name(model)),
            "lora_name": None if lora is None else [lora],
            "sampling_parameters": {**(sampling or {}), **fields},
        }
        options = (results_file, retry_failed, concurrency, background, progress)
        call = MapCall(task, settings, *options, self._retry.max_wait)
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
        return self._model if model is None else model

    def _turn(self, caller: str | Caller | None, background: bool) -> Turn:
        return _request.check_turn(self._caller if caller is None else caller, background)

    def _group(self, model: str | None) -> Group:
        return self._open_pool().group(_request.check_model(self._name(model)))

    def _open_pool(self) -> Pool:
        if self._closed:
            raise RequestCancelledError("the client is closed")
        if self._pool is None or self._pool.loop.is_closed():
            self._pool = Pool(self._transport, self._retry, self._on_retry)
        elif self._pool.loop is not asyncio.get_running_loop():
            raise RuntimeError("this Client is in use on another event loop; make one per loop")
        return self._pool


def _shaped(
    request: Generate,
    tools: Sequence[Mapping[str, Any]] | None,
    tool_choice: str | Mapping[str, Any] | None,
    response_format: Mapping[str, Any] | None,
    reasoning: bool,
) -> tuple[Generate | Http, Answer]:
    """What to send, and what reads its events."""
    if constraint := _tasks.constraint_for(response_format):
        if "structured_outputs" in request.sampling:
            raise InvalidArgumentError("give response_format or structured_outputs, not both")
        request.sampling |= check_sampling(constraint, "response_format")
    if tools or tool_choice or boolean("reasoning", reasoning):
        return _tasks.chat_request(request, tools, tool_choice), ChatAnswer(request.sampling)
    return request, Answer(request.sampling)


def _only(kind: type[_E], events: Iterable[Event]) -> _E:
    for event in events:
        if isinstance(event, kind):
            return event
    raise InternalError("the server ended the request without a result")
