"""The routes of FastChat's worker protocol."""

import asyncio
import base64
import struct
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import msgspec
from starlette.responses import Response

from triton_vllm_client import Prompt
from triton_vllm_gateway.api import Api
from triton_vllm_gateway.dialects.fastchat import parameters
from triton_vllm_gateway.dialects.fastchat.errors import FRAMED, WHOLE
from triton_vllm_gateway.dialects.fastchat.frames import build_frame
from triton_vllm_gateway.dialects.fastchat.parameters import GenerationBody, read_body
from triton_vllm_gateway.dialects.fastchat.templates import Templates
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import HeldStream, json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.store.keys import ANONYMOUS, Key
from triton_vllm_protocol.errors import InvalidArgumentError, TritonVLLMError

DEFAULT_MAX_NEW_TOKENS: Final = 256
MAX_EMBEDDING_TEXTS: Final = 4096


@dataclass
class FastChatWorker(Api):
    def __post_init__(self) -> None:
        self._templates = Templates(self.client, self.settings.conv_templates)
        self._slots = asyncio.Semaphore(self.settings.worker_concurrency)
        self._queue_length = 0

    def operations(self) -> list[Operation]:
        named = {"model": "vllm_model"}
        prompt = named | {"prompt": "one, two, three,"}
        generation = prompt | {"max_new_tokens": 16, "temperature": 0.7, "echo": False}
        texts = {"model": "embedder", "input": ["a cat"]}
        frames = "JSON frames with all the text so far, each ended by a NUL byte"
        post = partial(Operation, "POST", errors=WHOLE)
        return [
            post("/worker_generate_stream", self._stream, frames, generation, errors=FRAMED),
            post("/worker_generate", self._generate, "The last frame alone", generation),
            post("/worker_get_embeddings", self._embed, "Embed texts", texts),
            post("/count_token", self._count_tokens, "A prompt's length", prompt),
            post("/model_details", self._details, "The context length", named),
            post("/worker_get_conv_template", self._template, "How to build a chat prompt", named),
            Operation("POST", "/worker_get_status", self._status, "Model names and queue length"),
        ]

    async def status(self, key: Key = ANONYMOUS) -> dict[str, Any]:
        """While Triton is away the names stay, or the controller would forget this worker."""
        with suppress(TritonVLLMError):
            await self.catalog.refresh()
        names = [target.name for target in self.catalog.listed if self.may_use(key, target)]
        return {"model_names": names, "speed": 1, "queue_length": self._queue_length}

    async def _status(self, request: ApiRequest) -> Response:
        return json_response(await self.status(request.key))

    async def _generate(self, request: ApiRequest) -> Response:
        body, prompt, call = await self._prepare(request)
        async with self._slot():
            return json_response(build_frame(body, await self.client.generate(prompt, **call)))

    async def _stream(self, request: ApiRequest) -> Response:
        # A blank joins the next frame, and JSON allows it there.
        return HeldStream(self._frames(request), "application/octet-stream", filler=b" ")

    async def _frames(self, request: ApiRequest) -> AsyncGenerator[bytes, None]:
        body, prompt, call = await self._prepare(request)
        due = 0
        async with self._slot(), self.client.stream(prompt, **call) as stream:
            async for chunk in stream:
                tokens = stream.usage.completion_tokens
                if tokens >= due and not (chunk.finish_reason or chunk.index):
                    due = tokens + self.settings.stream_interval
                    yield msgspec.json.encode(build_frame(body, stream.completion())) + b"\0"
            yield msgspec.json.encode(build_frame(body, stream.completion())) + b"\0"

    async def _prepare(self, request: ApiRequest) -> tuple[GenerationBody, Prompt, dict[str, Any]]:
        body = read_body(request, GenerationBody)
        sampling = body.sampling(self.settings.default_max_tokens or DEFAULT_MAX_NEW_TOKENS)
        target = await self.admit(request, body.model)
        layout = await self._templates.derived(target)
        if layout and layout.stop_token_id is not None and layout.stop in body.stops:
            sampling["stop_token_ids"] = [*body.stop_token_ids, layout.stop_token_id]
        call = {"sampling": sampling, **target.address, **request.labels}
        return body, (layout and layout.read(body.prompt)) or body.prompt, call

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        self._queue_length += 1
        try:
            async with self._slots:
                yield
        finally:
            self._queue_length -= 1

    async def _embed(self, request: ApiRequest) -> Response:
        body = read_body(request, parameters.EmbeddingBody)
        texts = [body.input] if isinstance(body.input, str) else body.input
        if not 1 <= len(texts) <= MAX_EMBEDDING_TEXTS:
            raise InvalidArgumentError(f"input must hold 1 to {MAX_EMBEDDING_TEXTS} texts")
        call = (await self.admit(request, body.model, "embed")).address | request.labels
        call["priority"] = body.priority
        async with self._slot():
            tasks = [asyncio.create_task(self.client.embed(text, **call)) for text in texts]
            try:
                results = await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
        encode = _as_base64 if body.encoding_format == "base64" else list
        vectors = [encode(result.vector) for result in results]
        tokens = sum(result.prompt_tokens for result in results)
        return json_response({"embedding": vectors, "token_num": tokens})

    async def _count_tokens(self, request: ApiRequest) -> Response:
        body = read_body(request, parameters.PromptBody)
        target = await self.admit(request, body.model)
        layout = await self._templates.derived(target)
        prompt = (layout and layout.read(body.prompt)) or body.prompt
        tokens = await self.client.tokenize(prompt, model=target.status.name, caller=request.caller)
        return json_response({"count": len(tokens.token_ids), "error_code": 0})

    async def _details(self, request: ApiRequest) -> Response:
        target = await self.find(request, read_body(request, parameters.ModelBody).model)
        return json_response({"context_length": target.status.context_length})

    async def _template(self, request: ApiRequest) -> Response:
        target = await self.find(request, read_body(request, parameters.ModelBody).model)
        return json_response({"conv": await self._templates.conversation(target)})


def _as_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
