"""The routes that give a model work. Each has a codec, and the gateway picks the model."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any, Final

from starlette.responses import Response

from triton_vllm_gateway.api import Api
from triton_vllm_gateway.dialects.pipelines import fit_to_pipeline
from triton_vllm_gateway.http.body import read_form
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import HeldStream
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.keyed_request import SMALL_BYTES
from triton_vllm_gateway.keys import demand
from triton_vllm_protocol.dialects.codec import Codec, Origin
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.dialects.speech import Speech
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.model_names import Target
from triton_vllm_protocol.sizes import check_size
from triton_vllm_protocol.tasks import TASKS, require_task
from triton_vllm_protocol.values import Fields

BACKGROUND_TIER: Final = "flex"
"""The `service_tier` of work that yields to all other work."""


class InferenceApi(Api):
    def operation(self, path: str, kind: type[Codec]) -> Operation:
        handler = partial(self._answer, kind)
        return Operation("POST", path, handler, kind.summary, kind.example, kind.errors)

    async def _answer(self, kind: type[Codec], request: ApiRequest) -> Response:
        if kind is Speech:
            body, file = await _read_form(request)
        else:
            body, file = await self.read_json(request), b""
        return await self.respond(request, *await self.admit(request, kind, body, file))

    async def read_json(self, request: ApiRequest) -> Fields:
        return Fields("", await request.fields(self.catalog.max_json_items))

    async def admit(
        self, request: ApiRequest, kind: type[Codec], body: Fields, file: bytes = b""
    ) -> tuple[Target, Any]:
        """Returns the model, and the codec, which has read the body."""
        target = await self.find(request, kind.model_in(body), kind.task or "generate")
        if target.status.task in TASKS and not target.status.pipeline_inputs:
            require_task(kind.task, target.status.tasks)
        request.background |= body.given.get("service_tier") == BACKGROUND_TIER
        path, length = request.scope["path"], self.settings.default_max_tokens
        read = partial(kind, body, Origin(path, request.id, target.name, length, file))
        codec = await asyncio.to_thread(read) if len(request.content) > SMALL_BYTES else read()
        if "lora_name" in codec.request.sampling and target.lora is not None:
            raise InvalidArgumentError("lora_name cannot be used when model names an adapter")
        if "lora_name" in codec.request.sampling and request.key.models:
            raise HttpRefusal(403, "this key must name an adapter in model, not in lora_name")
        if len(request.content) > (most := target.status.max_prompt_bytes):
            size = await asyncio.to_thread(codec.request.text_bytes)
            check_size("the prompt", size, "max_prompt_bytes", most)  # before it fills the way
        if target.status.pipeline_inputs:
            fit_to_pipeline(codec.request, target, body)
        context = target.status.context_length
        estimate = partial(demand.of_request, codec.request, request.content, context)
        self.start_metering(request, target.full_name, estimate)
        return target, codec

    async def respond(
        self,
        request: ApiRequest,
        target: Target,
        codec: Codec,
        before_end: Callable[[], Awaitable[None]] | None = None,
    ) -> Response:
        reply = self.client.reply(codec, **target.address, **request.labels)
        reply.before_end = before_end
        if codec.streams:
            stream = HeldStream(reply.pieces(), codec.stream_type, codec.filler)
            reply.write_now = stream.write_now
            return stream
        return Response(await reply.whole(), media_type=codec.whole_type)


async def _read_form(request: ApiRequest) -> tuple[Fields, bytes]:
    async def content() -> AsyncGenerator[bytes, None]:
        yield request.content

    async with read_form(request, content(), len(request.content)) as (form, file):
        fields: dict[str, Any] = {
            name.removesuffix("[]"): form.getlist(name) if name.endswith("[]") else form[name]
            for name in form.keys() - {"file"}
        }
        return Fields("", fields), await file.read()
