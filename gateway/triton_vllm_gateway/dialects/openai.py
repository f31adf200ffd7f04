"""OpenAI's API, with vLLM's two routes for tokens."""

import time
from functools import partial
from typing import Any, Final

from msgspec.json import encode
from starlette.responses import Response

from triton_vllm_gateway.api import Api
from triton_vllm_gateway.dialects.relay import CHAT_EXAMPLE, relay
from triton_vllm_gateway.http.errors import ErrorFormat, openai_error
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_protocol.errors import TritonVLLMError
from triton_vllm_protocol.model_names import Target

_STARTED_AT: Final = int(time.time())


def _error_chunk(error: TritonVLLMError) -> bytes:
    return b"data: %b\n\n" % encode(openai_error(error))  # and no [DONE]


def _error_event(error: TritonVLLMError) -> bytes:
    # The Responses API's event is flat, but OpenAI's client raises only on a nested `error`.
    flat = {"type": "error", "code": error.code, "message": error.message, "param": None}
    return b"event: error\ndata: %b\n\n" % encode(flat | openai_error(error))


CHUNK_ERRORS: Final = ErrorFormat(event=_error_chunk)
RESPONSE_ERRORS: Final = ErrorFormat(event=_error_event)


class OpenAIApi(Api):
    def operations(self) -> list[Operation]:
        post, generate = partial(Operation, "POST"), partial(relay, self)
        whole = partial(relay, self, streams=False)
        prompt = {"model": "vllm_model", "prompt": "one, two, three,"}
        completion = prompt | {"max_tokens": 16, "temperature": 0.7, "stream": False}
        texts = {"model": "embedder", "input": ["a cat", "a dog"]}
        tokens = {"model": "vllm_model", "tokens": [100, 200]}
        return [
            Operation("GET", "/v1/models", self._list_models, "The models, adapters and aliases"),
            Operation("GET", "/v1/models/{model:path}", self._show_model, "One of them"),
            post("/v1/completions", generate, "Continue a text", completion, CHUNK_ERRORS),
            post("/v1/chat/completions", generate, "Answer a chat", CHAT_EXAMPLE, CHUNK_ERRORS),
            post("/v1/embeddings", whole, "Embed texts", texts),
            post("/tokenize", whole, "The token ids of a text or a chat", prompt),
            post("/detokenize", whole, "The text of token ids", tokens),
        ]

    async def _list_models(self, request: ApiRequest) -> Response:
        await self.catalog.refresh()
        cards = [_card(each) for each in self.catalog.listed if self.may_use(request.key, each)]
        return json_response({"object": "list", "data": cards})

    async def _show_model(self, request: ApiRequest) -> Response:
        return json_response(_card(await self.find(request, request.path_params["model"])))


def _card(target: Target) -> dict[str, Any]:
    return {
        "id": target.name,
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "triton-vllm",
        "root": target.status.source,
        "parent": None if target.name == target.status.name else target.status.name,
        "max_model_len": target.status.context_length,
        "task": target.status.task,
    }
