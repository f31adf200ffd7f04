"""The routes of FastChat's worker protocol."""

import asyncio
import base64
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Final

import msgspec

from triton_vllm_client import Client, Embedding, Prompt
from triton_vllm_gateway.catalog import Catalog, Target
from triton_vllm_gateway.exchange import Exchange
from triton_vllm_gateway.fastchat import parameters
from triton_vllm_gateway.fastchat.codes import Framed, Whole
from triton_vllm_gateway.fastchat.frames import build_frame
from triton_vllm_gateway.fastchat.parameters import Generation, read_body
from triton_vllm_gateway.fastchat.templates import Templates
from triton_vllm_gateway.routes import Route
from triton_vllm_gateway.settings import Settings
from triton_vllm_protocol.errors import InvalidArgumentError, TritonVLLMError

DEFAULT_MAX_NEW_TOKENS: Final = 256
MAX_EMBEDDING_TEXTS: Final = 4096


class Worker:
    def __init__(self, client: Client, catalog: Catalog, settings: Settings) -> None:
        self._client = client
        self._catalog = catalog
        self._templates = Templates(client, settings.worker.conv_templates)
        self._stream_interval = settings.worker.stream_interval
        self._default_max_tokens = settings.default_max_tokens or DEFAULT_MAX_NEW_TOKENS
        self._slots = asyncio.Semaphore(settings.worker.concurrency)
        self._queue_length = 0

    def routes(self) -> list[Route]:
        named = {"model": "vllm_model"}
        prompt = named | {"prompt": "one, two, three,"}
        generation = prompt | {"max_new_tokens": 16, "temperature": 0.7, "echo": False}
        texts = {"model": "embedder", "input": ["a cat"]}
        stream = "JSON frames with all the text so far, each ended by a NUL byte"
        whole = partial(Route, "POST", dialect=Whole())
        return [
            Route("POST", "/worker_generate_stream", self._stream, stream, generation, Framed()),
            whole("/worker_generate", self._generate, "The last frame alone", generation),
            whole("/worker_get_embeddings", self._embed, "Embed texts", texts),
            whole("/count_token", self._count_tokens, "A prompt's length", prompt),
            whole("/model_details", self._details, "The context length", named),
            whole("/worker_get_conv_template", self._template, "How to build a chat prompt", named),
            Route("POST", "/worker_get_status", self._status, "Model names and queue length"),
        ]

    async def status(self) -> dict[str, Any]:
        """While Triton is away the names stay, or the controller would forget this worker."""
        with suppress(TritonVLLMError):
            await self._catalog.refresh()
        names = [target.name for target in self._catalog.listed]
        return {"model_names": names, "speed": 1, "queue_length": self._queue_length}

    async def _status(self, exchange: Exchange) -> None:
        await exchange.reply_json(await self.status())

    async def _generate(self, exchange: Exchange) -> None:
        request, prompt, call = await self._prepare(exchange)
        async with self._slot():
            completion = await self._client.generate(prompt, **call)
        await exchange.reply_json(build_frame(request, completion))

    async def _stream(self, exchange: Exchange) -> None:
        request, prompt, call = await self._prepare(exchange)
        reported = -self._stream_interval
        async with self._slot(), self._client.stream(prompt, **call) as stream:
            async for chunk in stream:
                tokens = stream.usage.completion_tokens
                if chunk.finish_reason or chunk.index or tokens < reported + self._stream_interval:
                    continue
                reported = tokens
                await _write_frame(exchange, build_frame(request, stream.completion()))
            await _write_frame(exchange, build_frame(request, stream.completion()))
        await exchange.end()

    async def _prepare(self, exchange: Exchange) -> tuple[Generation, Prompt, dict[str, Any]]:
        request = read_body(exchange, Generation)
        sampling = request.sampling(self._default_max_tokens)
        target = await self._catalog.resolve(request.model)
        derived = await self._templates.derived(target)
        if derived and derived.stop_token_ids and derived.layout.stop in request.stops:
            sampling["stop_token_ids"] = [*request.stop_token_ids, *derived.stop_token_ids]
        call = {"sampling": sampling, **target.address, **exchange.labels}
        return request, await self._as_the_model_reads(request.prompt, target), call

    async def _as_the_model_reads(self, prompt: str, target: Target) -> Any:
        derived = await self._templates.derived(target)
        return (derived and derived.layout.read(prompt)) or prompt

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        self._queue_length += 1
        try:
            async with self._slots:
                yield
        finally:
            self._queue_length -= 1

    async def _embed(self, exchange: Exchange) -> None:
        request = read_body(exchange, parameters.Embedding)
        texts = [request.input] if isinstance(request.input, str) else request.input
        if not 1 <= len(texts) <= MAX_EMBEDDING_TEXTS:
            raise InvalidArgumentError(f"input must hold 1 to {MAX_EMBEDDING_TEXTS} texts")
        target = await self._catalog.resolve(request.model, "embed")
        async with self._slot():
            results = await self._embed_all(texts, target.address | exchange.labels)
        encode = _as_base64 if request.encoding_format == "base64" else list
        await exchange.reply_json(
            {
                "embedding": [encode(result.vector) for result in results],
                "token_num": sum(result.prompt_tokens for result in results),
            }
        )

    async def _embed_all(self, texts: list[str], where: dict[str, Any]) -> list[Embedding]:
        calls = [asyncio.create_task(self._client.embed(text, **where)) for text in texts]
        try:
            return await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()

    async def _count_tokens(self, exchange: Exchange) -> None:
        request = read_body(exchange, parameters.Counting)
        target = await self._catalog.resolve(request.model)
        prompt = await self._as_the_model_reads(request.prompt, target)
        tokens = await self._client.tokenize(prompt, model=target.status.name)
        await exchange.reply_json({"count": len(tokens.token_ids), "error_code": 0})

    async def _details(self, exchange: Exchange) -> None:
        target = await self._catalog.resolve(read_body(exchange, parameters.Named).model)
        await exchange.reply_json({"context_length": target.status.context_length})

    async def _template(self, exchange: Exchange) -> None:
        target = await self._catalog.resolve(read_body(exchange, parameters.Named).model)
        await exchange.reply_json({"conv": await self._templates.conversation(target)})


async def _write_frame(exchange: Exchange, frame: dict[str, Any]) -> None:
    if not exchange.started:
        await exchange.start_stream("application/octet-stream")
    await exchange.write(msgspec.json.encode(frame) + b"\0")


def _as_base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
