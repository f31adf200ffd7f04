"""Puts together what a request to `/v1/responses` names of stored responses."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import msgspec
from msgspec import Raw
from sqlalchemy import Connection

from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.responses import store
from triton_vllm_gateway.responses.store import Turn
from triton_vllm_gateway.store import listing
from triton_vllm_gateway.store.database import Database
from triton_vllm_gateway.store.tables import Owner
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.errors import InvalidArgumentError
from triton_vllm_protocol.values import brief

PREVIOUS: Final = "previous_response_id"


class _Item(msgspec.Struct):
    """All that the gateway reads of one."""

    id: Any = None
    type: Any = None
    role: Any = None


class _Response(msgspec.Struct):
    output: list[Raw]


read_items: Final = msgspec.json.Decoder(list[Raw]).decode
_read_item: Final = msgspec.json.Decoder(_Item).decode
_read_response: Final = msgspec.json.Decoder(_Response).decode


class Conversation(NamedTuple):
    items: list[Raw]
    previous_id: str | None = None  # a stored response with whose conversation it begins
    inherited: int = 0  # the items of that


def output_by_id(response: bytes) -> dict[str, Raw]:
    return {id: item for item in _read_response(response).output if (id := _read_item(item).id)}


def items_before(turns: list[Turn]) -> list[Raw]:
    """The input of the last turn's response."""
    return _items_of(turns[:-1]) + read_items(turns[-1].input)


def references(items: list[Raw]) -> dict[int, str]:
    """By place, the id in each `item_reference`. OpenAI lets one leave its type out."""
    found = {}
    for place, raw in enumerate(items):
        item = _read_item(raw) if memoryview(raw)[0] == ord("{") else _Item()
        is_bare = item.id is not None and item.type is None and item.role is None
        if item.type == "item_reference" or is_bare:
            found[place] = listing.read_id(f"input[{place}].id", item.id)
    return found


@dataclass
class Recall:
    """Reads for one request. What it brings in counts as that request's body."""

    database: Database
    owner: Owner
    request: ApiRequest
    max_bytes: int

    async def turns(self, id: str) -> list[Turn]:
        if (size := await self.database.read(store.conversation_bytes, self.owner, id)) is None:
            return []
        await self.request.make_room(len(self.request.content) + size)
        return await self.database.read(store.conversation, self.owner, id)

    async def conversation(self, previous: str | None, items: list[Raw]) -> Conversation:
        last_holder = None
        if named := references(items):
            await self.request.make_room(self.max_bytes)
            items, last_holder = await self.database.read(self._resolve, items, named)
        if previous:
            if not (turns := await self.turns(previous)):
                raise InvalidArgumentError(f"{PREVIOUS} {brief(previous)} names no stored response")
            earlier = _items_of(turns)
            return Conversation(self._checked(earlier + items), previous, len(earlier))
        # A client that sends each turn again need not have it stored again.
        earlier = _items_of(await self.turns(last_holder)) if last_holder else []
        if earlier and items[: len(earlier)] == earlier:
            return Conversation(items, last_holder, len(earlier))
        return Conversation(items)

    def _resolve(
        self, db: Connection, items: list[Raw], named: dict[int, str]
    ) -> tuple[list[Raw], str]:
        holders, found = store.holders(db, self.owner, set(named.values())), dict[str, Raw]()
        items, size = items.copy(), 0
        for place, id in named.items():
            if id in holders and id not in found:
                response = store.find(db, self.owner, holders[id])
                found |= (
                    {k: v.copy() for k, v in output_by_id(response).items()} if response else {}
                )
            if id not in found:
                raise InvalidArgumentError(f"input[{place}] names {brief(id)}, which is not stored")
            items[place] = found[id]
            if (size := size + len(found[id])) > self.max_bytes:
                break
        return self._checked(items), holders[id]

    def _checked(self, items: list[Raw]) -> list[Raw]:
        if sum(map(len, items)) > self.max_bytes:
            limit = f"{self.max_bytes} bytes (--max-body-bytes)"
            raise HttpRefusal(413, f"the conversation is larger than {limit}")
        return items


def _items_of(turns: Iterable[Turn]) -> list[Raw]:
    return [
        item
        for turn in turns
        for item in (*read_items(turn.input), *_read_response(turn.response).output)
    ]
