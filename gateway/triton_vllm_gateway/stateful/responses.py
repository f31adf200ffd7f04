"""`/v1/responses` with a memory. vLLM's handler has none: it is sent the whole conversation."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import msgspec
from msgspec import Raw
from msgspec.json import decode, encode
from starlette.responses import Response

from triton_vllm_gateway.api import Api
from triton_vllm_gateway.dialects.openai import RESPONSE_ERRORS
from triton_vllm_gateway.dialects.relay import relay
from triton_vllm_gateway.http.browsers import check_host
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import JSON, HeldStream, json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.stateful import listing
from triton_vllm_gateway.stateful.response_keeper import ResponseKeeper
from triton_vllm_gateway.store.keys import ANONYMOUS
from triton_vllm_gateway.store.responses import StoredResponse
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.tasks import COUNT_RESPONSE
from triton_vllm_protocol.values import boolean, brief, parse_json, refusal

_PREVIOUS: Final = "previous_response_id"
_EXAMPLE: Final = {"model": "vllm_model", "input": "Hello", "max_output_tokens": 16}
_LAST_EVENTS: Final = (b"event: response.completed", b"event: response.incomplete")
_FIRST_EVENTS: Final = (b"event: response.created", b"event: response.in_progress")

_fields: Final = msgspec.json.Decoder(dict[str, Raw]).decode
_items: Final = msgspec.json.Decoder(list[Raw]).decode


@dataclass
class ResponsesApi(Api):
    keeper: ResponseKeeper

    def operations(self) -> list[Operation]:
        route, one = partial(Operation, private=True), "/v1/responses/{id}"
        summary = "Answer, going on from previous_response_id"
        return [
            Operation("POST", "/v1/responses", self._create, summary, _EXAMPLE, RESPONSE_ERRORS),
            Operation("POST", COUNT_RESPONSE, self._count, "Count its input's tokens", _EXAMPLE),
            route("GET", one, self._show, "A stored response"),
            route("DELETE", one, self._delete, "Delete it"),
            route("GET", f"{one}/input_items", self._list_input, "The conversation before it"),
        ]

    async def _create(self, request: ApiRequest) -> Response:
        body = await self.recall(request)
        wanted, previous = _value(body, "store"), _value(body, _PREVIOUS)
        keeps = (wanted is None or boolean("store", wanted)) and self.keeper.can_keep

        def amend(reply: bytes | Raw, is_last: bool) -> bytes:
            fields = _fields(reply)
            id = decode(fields["id"])
            is_kept = keeps and bool(listing.ID.fullmatch(id))  # vLLM lets a caller choose it
            amended = encode({**fields, "store": is_kept, _PREVIOUS: previous})
            if is_kept and is_last:
                stored = StoredResponse(encode(_input_items(body)), amended)
                self.keeper.keep(request.key.owner, id, stored)
            return amended

        response = await relay(self, request)
        if isinstance(response, HeldStream):
            response.rewrite = partial(_amend_events, amend)
            return response
        return Response(amend(bytes(response.body), True), media_type=JSON)

    async def _count(self, request: ApiRequest) -> Response:
        await self.recall(request)
        return await relay(self, request, streams=False)

    async def recall(self, request: ApiRequest) -> dict[str, Raw]:
        """Put the earlier turns into the request's content, and return its fields."""
        try:
            body = _fields(request.content)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            request.fields()  # raises, with the better message
            raise InvalidArgumentError(f"the body is not valid JSON: {error}") from None
        if not (previous := _value(body, _PREVIOUS)):
            return body
        if not self.settings.store_responses:
            raise InvalidArgumentError(
                f"{_PREVIOUS} is not supported: this gateway stores no responses, "
                "so send the whole conversation"
            )
        if request.key is ANONYMOUS:
            check_host(request, self.settings)
        id = listing.read_id(_PREVIOUS, previous)
        if not (stored := await self.keeper.find(request.key.owner, id)):
            raise InvalidArgumentError(f"{_PREVIOUS} {brief(id)} names no stored response")
        earlier = _items(stored.input) + _items(_fields(stored.response)["output"])
        body["input"] = Raw(encode(earlier + _input_items(body)))
        request.content = encode({**body, _PREVIOUS: None})
        return body

    async def _show(self, request: ApiRequest) -> Response:
        if boolean("stream", request.query_params.get("stream", False)):
            raise InvalidArgumentError("stream is not supported for a stored response")
        return Response((await self._find(request)).response, media_type=JSON)

    async def _delete(self, request: ApiRequest) -> Response:
        await self._find(request)
        await self.keeper.remove(request.key.owner, id := request.path_params["id"])
        return json_response({"id": id, "object": "response", "deleted": True})

    async def _list_input(self, request: ApiRequest) -> Response:
        page = listing.read_page(request, usual=20, most=100)
        given = decode((await self._find(request)).input)
        items = [_in_full(place, item) for place, item in enumerate(given)]
        items = items if page.ascending else items[::-1]
        ids = [None, *(item["id"] for item in items)]
        if page.after not in ids:
            raise refusal("after", "the id of one of its items", page.after)
        return listing.list_response(items[ids.index(page.after) :], page)

    async def _find(self, request: ApiRequest) -> StoredResponse:
        id = listing.path_id(request, "response")
        if stored := await self.keeper.find(request.key.owner, id):
            return stored
        raise listing.not_found("response", id)


def _value(body: dict[str, Raw], name: str) -> Any:
    return parse_json(name, bytes(body[name])) if name in body else None


def _input_items(body: dict[str, Raw]) -> list[Raw]:
    given = bytes(body.get("input", b"[]"))
    if given.startswith(b'"'):
        return [Raw(b'{"role":"user","content":%b}' % given)]
    if given.startswith(b"["):
        return _items(given)
    raise refusal("input", "a string or a list of items", _value(body, "input"))


def _amend_events(amend: Callable[[Raw, bool], bytes], piece: bytes) -> bytes:
    """A piece is whole events. JSON escapes the quotes and line ends in a model's own text."""
    if b'"response":' not in piece:
        return piece
    events = piece.split(b"\n\n")
    for place, event in enumerate(events):
        name, _, data = event.partition(b"\ndata: ")
        if name in _FIRST_EVENTS + _LAST_EVENTS:
            fields = _fields(data)
            fields["response"] = Raw(amend(fields["response"], name in _LAST_EVENTS))
            events[place] = b"%b\ndata: %b" % (name, encode(fields))
    return b"\n\n".join(events)


def _in_full(place: int, item: dict[str, Any]) -> dict[str, Any]:
    """As OpenAI lists an item that was sent in short."""
    full = {"type": "message", "status": "completed"} | item
    if isinstance(text := item.get("content"), str):
        said = {"type": "output_text", "annotations": []}
        part = said if item.get("role") == "assistant" else {"type": "input_text"}
        full["content"] = [part | {"text": text}]
    digest = hashlib.blake2b(encode([place, item]), digest_size=12).hexdigest()
    return full | {"id": item.get("id") or f"item_{digest}"}
