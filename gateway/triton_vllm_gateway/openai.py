"""OpenAI's and Anthropic's routes. vLLM's own app answers them; the gateway picks the model."""

import time
from functools import partial
from typing import Any, Final

import msgspec

from triton_vllm_client import Client
from triton_vllm_gateway.catalog import Catalog, Target
from triton_vllm_gateway.errors import Dialect, HttpRefusal, openai_error, status_of
from triton_vllm_gateway.exchange import Exchange
from triton_vllm_gateway.routes import Route
from triton_vllm_protocol.errors import InvalidArgumentError, TritonVLLMError

_ANTHROPIC_TYPES: Final = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_MODEL_ROUTE: Final = "/v1/models/"
_GREETING: Final = [{"role": "user", "content": "Hello"}]


class _Events(Dialect):
    """A failed stream ends with an error event and without `[DONE]`."""

    def error_in_stream(self, error: TritonVLLMError) -> bytes:
        return b"data: %b\n\n" % self.error_reply(error)[1]


class _ResponseEvents(Dialect):
    def error_in_stream(self, error: TritonVLLMError) -> bytes:
        # The API's event is flat, but OpenAI's client raises only on a nested `error`.
        flat = {"type": "error", "code": error.code, "message": error.message, "param": None}
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(flat | openai_error(error))


class _Anthropic(Dialect):
    def error_reply(self, error: TritonVLLMError) -> tuple[int, bytes]:
        status = status_of(error)
        kind = _ANTHROPIC_TYPES.get(
            status, "invalid_request_error" if status < 500 else "api_error"
        )
        body = {"type": "error", "error": {"type": kind, "message": error.message}}
        return status, msgspec.json.encode(body)

    def error_in_stream(self, error: TritonVLLMError) -> bytes:
        return b"event: error\ndata: %b\n\n" % self.error_reply(error)[1]


class _Addressed(msgspec.Struct):
    """All that the gateway reads of a body. The rest is skipped, not built."""

    model: str | None = None


_ADDRESS_DECODER: Final = msgspec.json.Decoder(_Addressed)


class OpenAI:
    def __init__(self, client: Client, catalog: Catalog, default_max_tokens: int | None) -> None:
        self._client = client
        self._catalog = catalog
        self._default_max_tokens = default_max_tokens
        self._started_at = int(time.time())

    def routes(self) -> list[Route]:
        relay, embed = self._relay, partial(self._relay, task="embed")
        prompt = {"model": "vllm_model", "prompt": "one, two, three,"}
        chat = {"model": "vllm_model", "messages": _GREETING, "max_tokens": 16, "stream": False}
        completion = prompt | {"max_tokens": 16, "temperature": 0.7, "stream": False}
        response = {"model": "vllm_model", "input": "Hello", "max_output_tokens": 16}
        texts = {"model": "embedder", "input": ["a cat", "a dog"]}
        tokens = {"model": "vllm_model", "tokens": [100, 200]}
        return [
            Route("GET", "/v1/models", self._list_models, "The models, adapters and aliases"),
            Route("GET", _MODEL_ROUTE + "{model}", self._show_model, "One of them"),
            Route("POST", "/v1/completions", relay, "Continue a text", completion, _Events()),
            Route("POST", "/v1/chat/completions", relay, "Answer a chat", chat, _Events()),
            Route(
                "POST", "/v1/responses", relay, "Stateless responses", response, _ResponseEvents()
            ),
            Route("POST", "/v1/messages", relay, "Anthropic's messages", chat, _Anthropic()),
            Route("POST", "/v1/embeddings", embed, "Embed texts", texts),
            Route("POST", "/tokenize", relay, "The token ids of a text or a chat", prompt),
            Route("POST", "/detokenize", relay, "The text of token ids", tokens),
        ]

    async def _list_models(self, exchange: Exchange) -> None:
        await self._catalog.refresh()
        cards = [self._card(target) for target in self._catalog.listed]
        await exchange.reply_json({"object": "list", "data": cards})

    async def _show_model(self, exchange: Exchange) -> None:
        target = await self._catalog.resolve(exchange.path.removeprefix(_MODEL_ROUTE))
        await exchange.reply_json(self._card(target))

    def _card(self, target: Target) -> dict[str, Any]:
        return {
            "id": target.name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "triton-vllm",
            "root": target.status.source,
            "parent": None if target.name == target.status.name else target.status.name,
            "max_model_len": target.status.context_length,
        }

    async def _relay(self, exchange: Exchange, task: str = "generate") -> None:
        target = await self._catalog.resolve(_named_model(exchange), task)
        async with self._client.relay(
            exchange.path,
            self._with_default_length(exchange.body),
            reply_model=target.name,
            **target.address,
            **exchange.labels,
        ) as reply:
            if reply.content_type.startswith("text/event-stream"):
                await exchange.start_stream(reply.content_type)
                async for data in reply:
                    await exchange.write(data)
                return await exchange.end()
            body = b"".join([data async for data in reply])
        if reply.status >= 400 and exchange.path == "/v1/messages":
            # vLLM reports some of these in OpenAI's shape, and all with OpenAI's types.
            raise HttpRefusal(reply.status, msgspec.json.decode(body)["error"]["message"])
        return await exchange.reply(reply.status, body, reply.content_type)

    def _with_default_length(self, body: bytes) -> bytes:
        """The backend applies it, since only there can it yield to a nearly full context."""
        if self._default_max_tokens is None:
            return body
        fields = body.partition(b"{")[2].lstrip()
        comma = b"" if fields.startswith(b"}") else b","
        return b'{"default_max_tokens":%d%b%b' % (self._default_max_tokens, comma, fields)


def _named_model(exchange: Exchange) -> str | None:
    try:
        return _ADDRESS_DECODER.decode(exchange.body).model
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        exchange.json()  # raises, with the better message, for all but a mistyped name
        raise InvalidArgumentError("model must be a string") from None
