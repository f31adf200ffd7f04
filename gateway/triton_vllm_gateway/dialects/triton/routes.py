"""A model's metadata, `infer`, `generate` and `generate_stream`, carried over gRPC."""

from collections import ChainMap
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Final

import numpy
from starlette.responses import Response

from triton_vllm_gateway.api import Api, confined
from triton_vllm_gateway.dialects.triton.tensors import (
    JSON_LENGTH,
    read_infer,
    write_generate,
    write_infer,
)
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import HeldStream, json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.keyed_request import KeyedRequest
from triton_vllm_gateway.keys import demand
from triton_vllm_gateway.keys.demand import Demand
from triton_vllm_gateway.keys.store import Key
from triton_vllm_protocol import tensors
from triton_vllm_protocol.dialects.codec import EVENT_STREAM, JSON, Codec
from triton_vllm_protocol.dialects.errors import ErrorFormat, HttpRefusal, data_event
from triton_vllm_protocol.errors import InvalidArgumentError, NotFoundError, TritonVLLMError
from triton_vllm_protocol.requests import Generate
from triton_vllm_protocol.sampling import check_sampling
from triton_vllm_protocol.values import brief, json_object, parse_json, string

_Call = AbstractAsyncContextManager[AsyncIterator[Any]]

# With these a caller could take another's turn or cache, or get past the count of its tokens.
_RESERVED: Final = {
    *(tensors.CARRIER, tensors.CONTROL, tensors.ABORT_TOKEN),
    *(tensors.CALLER, tensors.CACHE_SCOPE),
}
_PROMPTS: Final = (tensors.TEXT_INPUT, tensors.MESSAGES, tensors.INPUT_TOKEN_IDS)
_JSON_INPUTS: Final = {
    *(tensors.SAMPLING_PARAMETERS, tensors.EMBEDDING_REQUEST, tensors.RERANK_REQUEST),
    *(tensors.CLASSIFY_REQUEST, tensors.TRANSCRIPTION_REQUEST),
}


def _error(error: TritonVLLMError) -> dict[str, str]:
    return {"error": error.message}


_ERRORS: Final = ErrorFormat(_error, lambda error: data_event(_error(error)))


class TritonApi(Api):
    def operations(self) -> list[Operation]:
        routes = [
            ("GET", "", self._metadata, "A Triton model's tensors"),
            ("POST", "/infer", self._infer, "Call it with tensors"),
            ("POST", "/generate", self._generate, "Call it with a JSON field for each input"),
            ("POST", "/generate_stream", self._generate_stream, "The same, with many responses"),
        ]
        return [
            Operation(method, model + action, handler, summary, errors=_ERRORS)
            for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}")
            for method, action, handler, summary in routes
        ]

    async def _metadata(self, request: ApiRequest) -> Response:
        return json_response(await self.describe(request.key, request.path_params["model"]))

    async def describe(self, key: Key, name: str) -> dict[str, Any]:
        """These routes take Triton's own names, which need not be those of language models."""
        if key.models and name not in key.models:
            raise confined(key)
        try:
            return await self.client.metadata(name)
        except NotFoundError:  # whose own words name the other models
            raise NotFoundError(f"there is no model {brief(name)}") from None

    async def _infer(self, request: ApiRequest) -> Response:
        await self.describe(request.key, request.path_params["model"])
        body, arrays = read_infer(request.content, request.headers.get(JSON_LENGTH))
        parameters = {k: v for k, v in body.parameters.items() if k != "binary_data_output"}
        call = self.call(
            request, arrays, parameters, [each.name for each in body.outputs], **request.path_params
        )
        content, json_length = write_infer(await _only_result(call), body)
        if json_length is None:
            return Response(content, media_type=JSON)
        return Response(content, 200, {JSON_LENGTH: str(json_length)}, "application/octet-stream")

    async def _generate(self, request: ApiRequest) -> Response:
        call, request_id = await self._generation(request)
        return Response(write_generate(await _only_result(call), request_id), media_type=JSON)

    async def _generate_stream(self, request: ApiRequest) -> Response:
        return HeldStream(_events(*await self._generation(request)), EVENT_STREAM, Codec.filler)

    async def _generation(self, request: ApiRequest) -> tuple[_Call, str]:
        """As in Triton, a field is an input if the model has one of its name, else a parameter."""
        fields = await request.fields(self.catalog.max_json_items)
        request_id = string(0, 1024)("id", fields.pop("id", ""))
        fields |= json_object("parameters", fields.pop("parameters", {}))
        metadata = await self.describe(request.key, request.path_params["model"])
        known = {each["name"] for each in metadata["inputs"]}
        inputs = {name: fields.pop(name) for name in known & fields.keys()}
        return self.call(request, inputs, fields, **request.path_params), request_id

    def call(
        self,
        request: KeyedRequest,
        inputs: Mapping[str, Any],
        parameters: Mapping[str, Any],
        outputs: Sequence[str] = (),
        *,
        model: str,
        version: str = "",
    ) -> _Call:
        if reserved := _RESERVED & {*inputs, *parameters}:
            raise InvalidArgumentError(f"{min(reserved)} cannot be sent through the gateway")
        settings = partial(_settings_in, {**parameters, **inputs})
        if request.key.models and "lora_name" in settings():
            raise HttpRefusal(403, "this key may not name an adapter in lora_name")
        request.background |= parameters.get(tensors.BACKGROUND) is True
        target = self.catalog.targets.get(model)
        generates = not inputs.keys().isdisjoint(_PROMPTS)
        context = target.status.context_length if target else 0

        def estimate() -> Demand:
            if not generates:
                return demand.of_input(request.content)
            sampling = check_sampling({name: settings().get(name) for name in ("n", "max_tokens")})
            asked = Generate([""], sampling, default_max_tokens=self.settings.default_max_tokens)
            return demand.of_request(asked, request.content, context)

        self.start_metering(request, model, estimate)
        labels = {name: value for name, value in request.labels.items() if name != "trace"}
        return self.client.infer(
            inputs, outputs=outputs, parameters=parameters, model=model, version=version, **labels
        )


def _settings_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    """These fields, and those of the JSON objects among them."""
    objects = [
        parse_json(name, text)
        for name in fields.keys() & _JSON_INPUTS
        for text in numpy.array(fields[name], object).ravel()
        if isinstance(text, str | bytes)
    ]
    objects += [fields[name] for name in fields.keys() & _JSON_INPUTS]
    return dict(ChainMap(*(each for each in objects if isinstance(each, dict)), dict(fields)))


async def _only_result(call: _Call) -> Any:
    async with call as results:
        first = await anext(results, None)
        if first is None or await anext(results, None) is not None:
            count = "no response" if first is None else "several responses"
            raise InvalidArgumentError(f"the model gave {count}: use generate_stream")
        return first


async def _events(call: _Call, request_id: str) -> AsyncGenerator[bytes, None]:
    async with call as results:
        async for result in results:
            yield b"data: %b\n\n" % write_generate(result, request_id)
