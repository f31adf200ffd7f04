"""`/v1/batches`."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

from sqlalchemy import Connection, Row
from starlette.responses import Response

from triton_vllm_gateway.batches import files, store
from triton_vllm_gateway.batches.dispatcher import BatchDispatcher, awaited_by
from triton_vllm_gateway.http.request import ApiRequest
from triton_vllm_gateway.http.responses import json_response
from triton_vllm_gateway.http.routing import Operation
from triton_vllm_gateway.store import listing
from triton_vllm_gateway.store.tables import Owner
from triton_vllm_protocol.dialects.errors import HttpRefusal
from triton_vllm_protocol.errors import InvalidArgumentError, TritonVLLMError
from triton_vllm_protocol.values import json_object, one_of, read_fields, refusal, string

_OUTCOMES: Final = ("completed", "failed", "expired", "cancelled")
_EXAMPLE: Final = {
    "input_file_id": "file-abc",
    "endpoint": "/v1/chat/completions",
    "completion_window": "24h",
}


@dataclass
class BatchesApi(listing.StoredApi):
    dispatcher: BatchDispatcher

    def operations(self) -> list[Operation]:
        return [
            Operation("GET", "/v1/batches", self._list, "Your batches"),
            Operation("POST", "/v1/batches", self._create, "Answer a file of requests", _EXAMPLE),
            Operation("GET", "/v1/batches/{id}", self._show, "One of them, with its progress"),
            Operation("DELETE", "/v1/batches/{id}", self._delete, "Forget one that has ended"),
            Operation(
                "POST", "/v1/batches/{id}/cancel", self._cancel, "Stop it, keeping its answers"
            ),
        ]

    async def _create(self, request: ApiRequest) -> Response:
        readers = {
            "input_file_id": listing.read_id,
            "endpoint": self.dispatcher.lines.read_endpoint,
            "completion_window": one_of("24h"),
            "metadata": _metadata,
            "output_expires_after": json_object,
        }
        fields = read_fields("the body", await request.fields(), readers)
        for name in ("input_file_id", "endpoint"):
            if name not in fields:
                raise InvalidArgumentError(f"the body has no {name}")
        fields.pop("completion_window", None)
        lifetime = fields.pop(name := "output_expires_after", None)
        fields["output_seconds"] = listing.read_lifetime(name, lifetime, self.settings)
        with suppress(TritonVLLMError):  # then the first answers settle whose weights they are
            await self.deployment.catalog.refresh()
            fields["fingerprints"] = self.deployment.catalog.fingerprints
        owner = await self._owner(request)
        batch = await self.database.write(self._insert, owner, fields)
        self.dispatcher.wake()
        return await self._respond(batch)

    def _insert(self, db: Connection, owner: Owner, fields: dict[str, Any]) -> Row[Any]:
        if not (file := files.find(db, owner, fields["input_file_id"])):
            raise listing.not_found("file", fields["input_file_id"])
        if file.purpose != "batch":
            raise InvalidArgumentError("input_file_id must name a file whose purpose is 'batch'")
        batch = store.create(db, **owner.columns, **fields)
        if files.stored_bytes(db, owner) > self.settings.max_stored_bytes:
            raise listing.no_room(self.settings)
        return batch

    async def _list(self, request: ApiRequest) -> Response:
        page = listing.read_page(request, usual=20, most=100)
        owner = await self._owner(request)
        rows = await self.database.read(store.page, owner, page)
        return listing.list_response(await self._describe(*rows), page)

    async def _show(self, request: ApiRequest) -> Response:
        return await self._respond(await self._find(request, "batch", store.find))

    async def _cancel(self, request: ApiRequest) -> Response:
        batch = await self._find(request, "batch", store.find)
        await self.database.write(store.cancel_all, batch.owner, id=batch.id)
        if not (batch := await self._find(request, "batch", store.find)).cancelling_at:
            raise HttpRefusal(409, f"a batch that is {_status(batch)} cannot be cancelled")
        self.dispatcher.wake()
        return await self._respond(batch)

    async def _delete(self, request: ApiRequest) -> Response:
        if not (batch := await self._find(request, "batch", store.find)).ended_at:
            raise HttpRefusal(409, f"the batch is {_status(batch)}; cancel it, and let it end")
        await self.database.write(store.remove, batch.id)
        return json_response({"id": batch.id, "object": "batch", "deleted": True})

    async def _respond(self, batch: Row[Any]) -> Response:
        return json_response((await self._describe(batch))[0])

    async def _describe(self, *batches: Row[Any]) -> list[dict[str, Any]]:
        running = Counter[str]()
        if any(awaited_by(each, running) for each in batches):
            running = await self.database.read(store.running_by_owner)
        return [_describe(each, awaited_by(each, running)) for each in batches]


def _metadata(name: str, value: Any) -> dict[str, str]:
    if len(pairs := json_object(name, value)) > 16:
        raise refusal(name, "an object of at most 16 fields", value)
    read_name, read_text = string(1, 64), string(0, 512)
    return {
        read_name(f"a name in {name}", key): read_text(f"a value in {name}", text)
        for key, text in pairs.items()
    }


def _status(batch: Row[Any]) -> str:
    if batch.ended_at:
        return str(batch.outcome)
    stages = ("cancelling", "finalizing", "in_progress")
    return next((stage for stage in stages if getattr(batch, f"{stage}_at")), "validating")


def _describe(batch: Row[Any], waits_for: str | None) -> dict[str, Any]:
    row, status = batch._asdict(), _status(batch)
    row |= {f"{each}_at": batch.ended_at if each == status else None for each in _OUTCOMES}
    stages = ("created", "expires", "in_progress", "finalizing", "cancelling", *_OUTCOMES)
    shown = ("id", "endpoint", "model", "input_file_id", "output_file_id", "error_file_id")
    ours = {"unanswered": batch.unanswered, "waits_for": waits_for}
    return {
        **{name: value for name, value in ours.items() if value is not None},
        **{name: row[name] for name in (*shown, "metadata")},
        "object": "batch",
        "status": status,
        "completion_window": "24h",
        "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
        "request_counts": {name: row[name] for name in ("total", "completed", "failed")},
        "usage": {
            "input_tokens": batch.prompt_tokens,
            "output_tokens": batch.completion_tokens,
            "input_tokens_details": {"cached_tokens": 0},  # OpenAI's types need these two
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": batch.prompt_tokens + batch.completion_tokens,
        },
        **{f"{each}_at": row[f"{each}_at"] and int(row[f"{each}_at"]) for each in stages},
    }
