"""The routes of FastChat's worker protocol."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.responses import Response

from triton_vllm_gateway.dialects.fastchat.layout import ChatLayout
from triton_vllm_gateway.dialects.fastchat.templates import Templates
from triton_vllm_gateway.dialects.inference import InferenceApi
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import HeldStream, json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.keys.store import ANONYMOUS, Key
from triton_vllm_protocol.dialects.codec import Codec
from triton_vllm_protocol.dialects.fastchat import (
    FRAMED_ERRORS,
    WHOLE_ERRORS,
    BadTypeError,
    FastChatEmbeddings,
    Frames,
    ModelBody,
    TokenCount,
    read_body,
)
from triton_vllm_protocol.errors import InvalidArgumentError, TritonVLLMError
from triton_vllm_protocol.model_names import Target
from triton_vllm_protocol.requests import Chat
from triton_vllm_protocol.values import Fields


@dataclass
class FastChatApi(InferenceApi):
    def __post_init__(self) -> None:
        self._templates = Templates(self.client, self.settings.conv_templates)
        self._slots = asyncio.Semaphore(self.settings.fastchat_concurrency)
        self._queue_length = 0

    def operations(self) -> list[Operation]:
        named = {"model": "vllm_model"}
        frames = "JSON frames with all the text so far, each ended by a NUL byte"
        post = partial(Operation, "POST", errors=WHOLE_ERRORS)
        return [
            post(
                "/worker_generate_stream",
                self._generate,
                frames,
                Frames.example,
                errors=FRAMED_ERRORS,
            ),
            post("/worker_generate", self._generate, Frames.summary, Frames.example),
            self.operation("/worker_get_embeddings", FastChatEmbeddings),
            post("/count_token", self._count_tokens, TokenCount.summary, TokenCount.example),
            post("/model_details", self._details, "The context length", named),
            post("/worker_get_conv_template", self._template, "How to build a chat prompt", named),
            Operation("POST", "/worker_get_status", self._status, "Model names and queue length"),
        ]

    async def status(self, key: Key = ANONYMOUS) -> dict[str, Any]:
        """While Triton is away the names stay, or the controller would forget this worker."""
        with suppress(TritonVLLMError):
            await self.catalog.refresh()
        names = [target.name for target in self.usable(key)]
        return {"model_names": names, "speed": 1, "queue_length": self._queue_length}

    async def _status(self, request: ApiRequest) -> Response:
        return json_response(await self.status(request.key))

    async def read_json(self, request: ApiRequest) -> Fields:
        try:
            return await super().read_json(request) if request.content else Fields("", {})
        except InvalidArgumentError as error:
            raise BadTypeError(error.message) from None

    async def respond(
        self, request: ApiRequest, target: Target, codec: Codec, *more: Any
    ) -> Response:
        async def in_a_slot(pieces: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
            async with self._slot(), aclosing(pieces):
                async for piece in pieces:
                    yield piece

        async with nullcontext() if codec.streams else self._slot():
            response = await super().respond(request, target, codec)
        if isinstance(response, HeldStream):
            response.pieces = in_a_slot(response.pieces)
        return response

    async def _generate(self, request: ApiRequest) -> Response:
        target, codec = await self.admit(request, Frames, await self.read_json(request))
        codec.interval = self.settings.stream_interval
        layout = await self._read_chat_back(target, codec)
        if layout and layout.stop_token_id is not None and layout.stop in codec.body.stops:
            stop_token_ids = [*codec.body.stop_token_ids, layout.stop_token_id]
            codec.request.sampling["stop_token_ids"] = stop_token_ids
        return await self.respond(request, target, codec)

    async def _count_tokens(self, request: ApiRequest) -> Response:
        target, codec = await self.admit(request, TokenCount, await self.read_json(request))
        await self._read_chat_back(target, codec)
        return await super().respond(request, target, codec)

    async def _read_chat_back(self, target: Target, codec: Any) -> ChatLayout | None:
        layout = await self._templates.derived(target)
        if layout and (messages := layout.read(codec.request.prompts[0])):
            codec.request.prompts = [Chat(messages)]
        return layout

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        self._queue_length += 1
        try:
            async with self._slots:
                yield
        finally:
            self._queue_length -= 1

    async def _details(self, request: ApiRequest) -> Response:
        target = await self.find(request, read_body(await self.read_json(request), ModelBody).model)
        return json_response({"context_length": target.status.context_length})

    async def _template(self, request: ApiRequest) -> Response:
        target = await self.find(request, read_body(await self.read_json(request), ModelBody).model)
        return json_response({"conv": await self._templates.conversation(target)})
