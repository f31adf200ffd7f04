"""`/v1/responses` with a memory. vLLM's handler has none: it is sent the whole conversation."""

import hashlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Final

import msgspec
from msgspec import Raw
from msgspec.json import decode, encode
from starlette.responses import Response

from triton_vllm_gateway.api import Api
from triton_vllm_gateway.deployment import Deployment
from triton_vllm_gateway.dialects.openai import RESPONSE_ERRORS
from triton_vllm_gateway.dialects.relay import relay
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import JSON, HeldStream, json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.stateful import listing
from triton_vllm_gateway.stateful.conversation import (
    PREVIOUS,
    Conversation,
    Recall,
    items_before,
    output_by_id,
    read_items,
    references,
)
from triton_vllm_gateway.stateful.response_keeper import ResponseKeeper
from triton_vllm_gateway.store import responses
from triton_vllm_gateway.store.database import Database
from triton_vllm_gateway.store.responses import NewResponse
from triton_vllm_gateway.store.rows import Owner
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.tasks import COUNT_RESPONSE
from triton_vllm_protocol.values import boolean, parse_json, refusal

_EXAMPLE: Final = {"model": "vllm_model", "input": "Hello", "max_output_tokens": 16}
_LAST_EVENTS: Final = (b"event: response.completed", b"event: response.incomplete")
_FIRST_EVENTS: Final = (b"event: response.created", b"event: response.in_progress")

_fields: Final = msgspec.json.Decoder(dict[str, Raw]).decode


@dataclass
class ResponsesApi(Api):
    database: Database
    deployment: Deployment
    keeper: ResponseKeeper

    def operations(self) -> list[Operation]:
        one = "/v1/responses/{id}"
        summary = "Answer, going on from previous_response_id"
        return [
            Operation("POST", "/v1/responses", self._create, summary, _EXAMPLE, RESPONSE_ERRORS),
            Operation("POST", COUNT_RESPONSE, self._count, "Count its input's tokens", _EXAMPLE),
            Operation("GET", one, self._show, "A stored response"),
            Operation("DELETE", one, self._delete, "Delete it"),
            Operation("GET", f"{one}/input_items", self._list_input, "The conversation before it"),
        ]

    async def _create(self, request: ApiRequest) -> Response:
        body, conversation = await self._complete(request)
        wanted, previous = _value(body, "store"), _value(body, PREVIOUS)
        keeps = wanted is None or boolean("store", wanted)

        async def amend(reply: bytes | Raw, is_last: bool) -> bytes:
            fields = {**_fields(reply), PREVIOUS: previous}
            id = decode(fields["id"])  # vLLM lets a caller choose it
            is_kept = keeps and self.keeper.can_keep and bool(listing.ID.fullmatch(id))
            amended = encode(fields | {"store": is_kept})
            if is_kept and is_last:
                owner, items = await self._owner(request), list(output_by_id(amended))
                if not await self.keeper.keep(
                    NewResponse(owner, id, *conversation, amended, items)
                ):
                    return encode(fields | {"store": False})
            return amended

        response = await relay(self, request)
        if isinstance(response, HeldStream):
            response.pieces = _amended(response.pieces, amend)
            return response
        return Response(await amend(bytes(response.body), True), media_type=JSON)

    async def _count(self, request: ApiRequest) -> Response:
        await self._complete(request)
        return await relay(self, request, streams=False)

    async def _complete(self, request: ApiRequest) -> tuple[dict[str, Raw], Conversation]:
        """Put the stored turns and items that a request names into its content."""
        try:
            body = _fields(request.content)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            request.fields()  # raises, with the better message
            raise InvalidArgumentError(f"the body is not valid JSON: {error}") from None
        items = _input_items(body)
        previous = listing.read_id(PREVIOUS, id) if (id := _value(body, PREVIOUS)) else None
        if not (previous or references(items)):
            return body, Conversation(items)
        if not self.settings.store_responses:
            raise InvalidArgumentError(
                f"{PREVIOUS if previous else 'item_reference'} is not supported: this gateway "
                "stores no responses, so send the whole conversation"
            )
        conversation = await (await self._recall(request)).conversation(previous, items)
        request.content = encode({**body, "input": conversation.items, PREVIOUS: None})
        await request.make_room(len(request.content))
        return body, conversation

    async def _show(self, request: ApiRequest) -> Response:
        if boolean("stream", request.query_params.get("stream", False)):
            raise InvalidArgumentError("stream is not supported for a stored response")
        id = listing.path_id(request, "response")
        if response := await self.database.read(responses.find, await self._owner(request), id):
            return Response(response, media_type=JSON)
        raise listing.not_found("response", id)

    async def _delete(self, request: ApiRequest) -> Response:
        id, owner = listing.path_id(request, "response"), await self._owner(request)
        if not await self.database.write(responses.remove, owner, id):
            raise listing.not_found("response", id)
        self.keeper.recount(owner)
        return json_response({"id": id, "object": "response", "deleted": True})

    async def _list_input(self, request: ApiRequest) -> Response:
        page = listing.read_page(request, usual=20, most=100)
        id = listing.path_id(request, "response")
        if not (turns := await (await self._recall(request)).turns(id)):
            raise listing.not_found("response", id)
        items = [_in_full(place, decode(item)) for place, item in enumerate(items_before(turns))]
        items = items if page.ascending else items[::-1]
        ids = [None, *(item["id"] for item in items)]
        if page.after not in ids:
            raise refusal("after", "the id of one of its items", page.after)
        return listing.list_response(items[ids.index(page.after) :], page)

    async def _owner(self, request: ApiRequest) -> Owner:
        return await self.deployment.owner(request.key.owner)

    async def _recall(self, request: ApiRequest) -> Recall:
        owner = await self._owner(request)
        return Recall(self.database, owner, request, self.settings.max_body_bytes)


def _value(body: dict[str, Raw], name: str) -> Any:
    return parse_json(name, bytes(body[name])) if name in body else None


def _input_items(body: dict[str, Raw]) -> list[Raw]:
    given = bytes(body.get("input", b"[]"))
    if given.startswith(b'"'):
        return [Raw(b'{"role":"user","content":%b}' % given)]
    if given.startswith(b"["):
        return read_items(given)
    raise refusal("input", "a string or a list of items", _value(body, "input"))


_Amend = Callable[[Raw, bool], Awaitable[bytes]]


async def _amended(
    pieces: AsyncGenerator[bytes, None], amend: _Amend
) -> AsyncGenerator[bytes, None]:
    """A piece is whole events. JSON escapes the quotes and line ends in a model's own text."""
    async with aclosing(pieces):
        async for piece in pieces:
            yield await _amend_events(amend, piece) if b'"response":' in piece else piece


async def _amend_events(amend: _Amend, piece: bytes) -> bytes:
    events = piece.split(b"\n\n")
    for place, event in enumerate(events):
        name, _, data = event.partition(b"\ndata: ")
        if name in _FIRST_EVENTS + _LAST_EVENTS:
            fields = _fields(data)
            fields["response"] = Raw(await amend(fields["response"], name in _LAST_EVENTS))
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
