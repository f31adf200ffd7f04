"""`/v1/responses` with a memory. Its codec has none, and is given the whole conversation."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from msgspec import Raw
from msgspec.json import decode, encode
from starlette.responses import Response

from triton_vllm_gateway.dialects.inference import InferenceApi
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.responses import store
from triton_vllm_gateway.responses.conversation import (
    PREVIOUS,
    Conversation,
    Recall,
    items_before,
    output_by_id,
    references,
)
from triton_vllm_gateway.responses.keeper import ResponseKeeper
from triton_vllm_gateway.responses.store import NewResponse
from triton_vllm_gateway.store import listing
from triton_vllm_gateway.store.database import Database
from triton_vllm_gateway.store.deployment import Deployment
from triton_vllm_gateway.store.tables import Owner
from triton_vllm_protocol.dialects.codec import JSON
from triton_vllm_protocol.dialects.responses import CountResponse, Responses
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.tasks import COUNT_RESPONSE, RESPONSES
from triton_vllm_protocol.values import Fields, boolean, refusal


@dataclass
class ResponsesApi(InferenceApi):
    database: Database
    deployment: Deployment
    keeper: ResponseKeeper

    def operations(self) -> list[Operation]:
        one = "/v1/responses/{id}"
        return [
            replace(self.operation(RESPONSES, Responses), handler=self._create),
            replace(self.operation(COUNT_RESPONSE, CountResponse), handler=self._count),
            Operation("GET", one, self._show, "A stored response"),
            Operation("DELETE", one, self._delete, "Delete it"),
            Operation("GET", f"{one}/input_items", self._list_input, "The conversation before it"),
        ]

    async def _create(self, request: ApiRequest) -> Response:
        body, previous, conversation = await self._complete(request)
        target, codec = await self.admit(request, Responses, body)
        keeps = body.flag("store", True) and self.keeper.can_keep
        codec.fields |= {PREVIOUS: previous, "store": keeps}

        async def keep() -> None:
            whole, owner = codec.whole(codec.answer), await self._owner(request)
            new = NewResponse(
                owner, codec.fields["id"], *conversation, whole, list(output_by_id(whole))
            )
            codec.fields["store"] = await self.keeper.keep(new)

        return await self.respond(request, target, codec, keep if keeps else None)

    async def _count(self, request: ApiRequest) -> Response:
        body, _, _ = await self._complete(request)
        return await self.respond(request, *await self.admit(request, CountResponse, body))

    async def _complete(self, request: ApiRequest) -> tuple[Fields, str | None, Conversation]:
        """Its body with the stored turns and items that it names, and the id of those turns."""
        body = await self.read_json(request)
        items = _input_items(body.given.get("input", []))
        previous = listing.read_id(PREVIOUS, id) if (id := body.given.pop(PREVIOUS, None)) else None
        if not (previous or references(items)):
            return body, None, Conversation(items)
        if not self.settings.store_responses:
            raise InvalidArgumentError(
                f"{PREVIOUS if previous else 'item_reference'} is not supported: this gateway "
                "stores no responses, so send the whole conversation"
            )
        conversation = await (await self._recall(request)).conversation(previous, items)
        request.content = encode(body.given | {"input": conversation.items})
        await request.make_room(len(request.content))
        return await self.read_json(request), previous, conversation

    async def _show(self, request: ApiRequest) -> Response:
        if boolean("stream", request.query_params.get("stream", False)):
            raise InvalidArgumentError("stream is not supported for a stored response")
        id = listing.path_id(request, "response")
        if response := await self.database.read(store.find, await self._owner(request), id):
            return Response(response, media_type=JSON)
        raise listing.not_found("response", id)

    async def _delete(self, request: ApiRequest) -> Response:
        id, owner = listing.path_id(request, "response"), await self._owner(request)
        if not await self.database.write(store.remove, owner, id):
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


def _input_items(given: Any) -> list[Raw]:
    if not isinstance(given, str | list):
        raise refusal("input", "a string or a list of items", given)
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return [Raw(encode(item)) for item in items]


def _in_full(place: int, item: dict[str, Any]) -> dict[str, Any]:
    """As OpenAI lists an item that was sent in short."""
    full = {"type": "message", "status": "completed"} | item
    if isinstance(text := item.get("content"), str):
        said = {"type": "output_text", "annotations": []}
        part = said if item.get("role") == "assistant" else {"type": "input_text"}
        full["content"] = [part | {"text": text}]
    digest = hashlib.blake2b(encode([place, item]), digest_size=12).hexdigest()
    return full | {"id": item.get("id") or f"item_{digest}"}
