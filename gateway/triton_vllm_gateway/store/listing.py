"""What the routes of files, batches and responses share: ids, lists, and lifetimes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

from sqlalchemy import Row
from starlette.responses import Response

from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import json_response
from triton_vllm_gateway.settings import GatewaySettings
from triton_vllm_gateway.store.database import Database
from triton_vllm_gateway.store.deployment import Deployment
from triton_vllm_gateway.store.tables import Owner, Page
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.values import brief, integer, one_of, read_fields, refusal

ID: Final = re.compile(r"[A-Za-z0-9_.:-]{1,256}")

_LIFETIME: Final = {"anchor": one_of("created_at"), "seconds": integer(3600, 30 * 86_400)}


def read_id(name: str, value: Any) -> str:
    if type(value) is not str or not ID.fullmatch(value):
        raise refusal(name, "an id", value)
    return value


def not_found(kind: str, id: str) -> HttpRefusal:
    """Also for another key's, so that nobody learns which ids exist."""
    return HttpRefusal(404, f"there is no {kind} {brief(id)}")


def path_id(request: ApiRequest, kind: str) -> str:
    id: str = request.path_params["id"]
    if not ID.fullmatch(id):
        raise not_found(kind, id)
    return id


def read_page(request: ApiRequest, usual: int, most: int) -> Page:
    query = request.query_params
    limit = integer(1, most)("limit", query.get("limit", usual))
    after = read_id("after", query["after"]) if query.get("after") else None
    return Page(limit, after, one_of("asc", "desc")("order", query.get("order", "desc")) == "asc")


def list_response(items: Sequence[dict[str, Any]], page: Page) -> Response:
    """`items` go on beyond the page, if there are more."""
    data = items[: page.limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    ends = {"first_id": first, "last_id": last, "has_more": len(items) > page.limit}
    return json_response({"object": "list", "data": data, **ends})


def read_lifetime(name: str, given: Any, settings: GatewaySettings) -> float:
    """The seconds of an `expires_after`. Nothing outlasts `--keep-days`."""
    fields = read_fields(name, given or {}, _LIFETIME, prefix=f"{name}.")
    return float(min(fields.get("seconds", settings.keep_seconds), settings.keep_seconds))


def no_room(settings: GatewaySettings) -> HttpRefusal:
    limit = f"{settings.max_stored_bytes} bytes (--max-stored-bytes)"
    return HttpRefusal(413, f"a key's files and batches may take {limit}; delete some files")


@dataclass
class StoredApi:
    database: Database
    deployment: Deployment
    settings: GatewaySettings

    async def _owner(self, request: ApiRequest) -> Owner:
        return await self.deployment.owner(request.key.owner)

    async def _find(
        self, request: ApiRequest, kind: str, find: Callable[..., Row[Any] | None]
    ) -> Row[Any]:
        id = path_id(request, kind)
        if row := await self.database.read(find, await self._owner(request), id):
            return row
        raise not_found(kind, id)
